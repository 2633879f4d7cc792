"""Find, generate and remove the files of a data set."""
