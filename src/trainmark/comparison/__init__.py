"""One run against another: which figures are judged, their noise, and what makes it unfair."""
