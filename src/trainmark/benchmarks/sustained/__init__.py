"""`sustained`: whether the largest job slows down or leaks memory under steady load."""
