"""The hot loops, each with a plain torch reference."""
