"""The first two stages for a table: a file or a frame as a ``Table`` of cells, and that as a ``Log``."""
