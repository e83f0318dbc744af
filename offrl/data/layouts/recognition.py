"""Telling which layout a file has."""

from offrl.data.hdf5 import Group
from offrl.data.layouts.flat import read_converted, read_flat
from offrl.data.log import Log
from offrl.data.options import ReadOptions


def read_log(root: Group, options: ReadOptions) -> Log:
    field = options.field or {}
    if root.attribute("offrl_format") is not None:
        return read_converted(root, field)
    return read_flat(root, field)
