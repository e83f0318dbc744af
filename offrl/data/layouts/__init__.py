"""The second stage: groups and columns as a ``Log``, with one small reader for each writer."""
