"""The first stage: an HDF5 file as groups and columns that have not been read yet."""
