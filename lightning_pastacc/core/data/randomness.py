"""Reading the past must not move the generators that training draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def isolated_generators(device: torch.device | None = None) -> Iterator[None]:
    """Put back Python's, NumPy's and torch's global generators on the way out, after an error too."""
    python = random.getstate()
    numpy = np.random.get_state()
    device = device or torch.device("cpu")
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
