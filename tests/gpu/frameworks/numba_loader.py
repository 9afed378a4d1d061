"""Numba's `cuda` module, patched to load with a NumPy that no longer has `row_stack`."""

# mypy: disable-error-code="import-not-found"

import importlib

import numpy

numpy.row_stack = numpy.vstack
cuda = importlib.import_module("numba.cuda")
