"""What DLIO's commands take and write."""
