"""A result as one HTML page. `page.py` puts it together."""
