"""The read path. A format encodes samples, a store holds the files, and a loader schedules the reads."""
