"""What did this fine-tune do to accuracy on all the past test data?"""

from lightning_pastacc.core.engine import PastAccuracy
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.history.adopted import load_adopted
from lightning_pastacc.core.methods.choices import Boundary, GradSum, Probe
from lightning_pastacc.core.results import Change, Report
from lightning_pastacc.plugin.monitor import PastAccuracyMonitor

__all__ = [
    "Boundary",
    "Change",
    "Gate",
    "GradSum",
    "PastAccuracy",
    "PastAccuracyMonitor",
    "Probe",
    "Report",
    "load_adopted",
]
