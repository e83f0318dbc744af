"""A trained run at work: scoring a file, and exporting."""
