"""`recovery`: the time from a killed or hung rank to the next finished step."""
