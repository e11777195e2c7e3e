"""A callback base that runs under both `lightning.pytorch` and `pytorch_lightning`."""

import sys
from typing import TYPE_CHECKING

if "pytorch_lightning" not in sys.modules:
    import lightning.pytorch

from lightning_utilities.core import rank_zero

# Each namespace, once imported, sends all of Lightning's messages to its own logger. Keep the one that the user has.
_log = rank_zero.log

import lightning.pytorch  # noqa: E402
import pytorch_lightning  # noqa: E402

rank_zero.log = _log

# For annotations. Those of `pytorch_lightning` have the same members.
Trainer = lightning.pytorch.Trainer
LightningModule = lightning.pytorch.LightningModule

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass
