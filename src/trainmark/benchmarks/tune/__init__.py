"""`tune`: a search for faster gradient synchronisation, and the confirmation of its gain."""
