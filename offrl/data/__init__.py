"""File to dataset, in stages: ``hdf5`` or ``tables``, then ``layouts``, ``episodes`` and ``infer``."""
