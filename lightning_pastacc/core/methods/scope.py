"""Which parameters the default GradSum covers. The rule rests on sizes alone, and never on a clock."""

from typing import NamedTuple

from lightning_pastacc.core.evaluation.features import Head

# A sample's backward pass costs about as much as three forward passes, so one draw in 50 samples adds 6% to a pass.
SAMPLES_A_DRAW = 50
MIN_DRAWS = 200
MAX_DRAWS = 2000
DRAWS_A_CLASS = 10
MAX_VALUES = 2**23  # classes × trained parameters
SMALL_MODEL = 10**6  # parameters, up to which the least number of draws takes too little time to count


class Scope(NamedTuple):
    """GradSum covers all that trains if it is `whole`; else the `head` if there is one; else nothing."""

    whole: bool
    draws: int  # the most samples that it may run
    head: Head | None = None


def affordable(trained: dict[str, int], parameters: int, classes: int, samples: int, head: Head | None) -> Scope:
    """The widest scope that adds little to a pass over `samples`. `trained` has the sizes of what trains."""
    free_draws = samples // SAMPLES_A_DRAW
    draws = min(max(free_draws, MIN_DRAWS), MAX_DRAWS)
    is_quick = free_draws >= MIN_DRAWS or parameters <= SMALL_MODEL
    is_small = classes * sum(trained.values()) <= MAX_VALUES
    head_is_all = head is not None and trained.keys() <= set(head.names)
    if is_quick and is_small and classes * DRAWS_A_CLASS <= draws and not head_is_all:
        return Scope(True, draws)
    return Scope(False, draws, head)
