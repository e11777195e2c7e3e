"""What did this fine-tune do to accuracy on all the past test data?"""

# Lazy, since each of a loader's workers imports this package, and Lightning would take it seconds.
lazy from lightning_pastacc.core.engine import PastAccuracy
lazy from lightning_pastacc.core.gate import Gate
lazy from lightning_pastacc.core.history.adopted import load_adopted
lazy from lightning_pastacc.core.methods.choices import Boundary, GradSum, Probe
lazy from lightning_pastacc.core.results import Change, Report
lazy from lightning_pastacc.plugin.monitor import PastAccuracyMonitor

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
