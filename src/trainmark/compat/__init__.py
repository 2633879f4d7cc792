"""Other tools' commands and files. Their names and quirks stay here."""
