"""The first two stages for a table: a CSV or Parquet file as a ``Log``."""
