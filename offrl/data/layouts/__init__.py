"""One small adapter for each way of laying out a log."""
