"""The past: named data sets, their batches and digests, and the slices that reports are about."""
