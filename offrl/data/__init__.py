"""File to episodes: layouts, validation, the store, and writing."""
