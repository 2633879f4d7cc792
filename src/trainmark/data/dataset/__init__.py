"""Finding, generating and removing the files of a data set."""
