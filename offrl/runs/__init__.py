"""A run on disk: its record, its weights, its folder, and what may change when it is resumed."""
