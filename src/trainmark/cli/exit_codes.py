"""The exit codes of `trainmark`."""

MET, MISSED, BAD_INPUT, FAILED, UNDECIDED = range(5)
