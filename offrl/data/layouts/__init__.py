"""One adapter for each way that a log is laid out in a file."""
