"""The last stage: the ``Episodes`` of one or more files as a store and its schema."""
