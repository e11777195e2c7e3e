"""Data sets, drift, models and the incremental runner behind `pastacc`."""
