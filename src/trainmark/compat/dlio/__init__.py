"""The arguments that DLIO's commands take, and the files that they write."""
