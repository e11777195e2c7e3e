"""Estimating a change on the whole past from a few samples. NumPy only: no model runs here."""
