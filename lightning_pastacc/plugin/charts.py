"""What TensorBoard gets besides scalars."""

from collections.abc import Sequence
from typing import Any

from lightning_pastacc.core.methods.regression import Regression
from lightning_pastacc.core.results import Report
from lightning_pastacc.plugin.compat import is_a


def draw_charts(
    loggers: Sequence[Any], prefix: str, report: Report, regression: Regression | None, laid_out: set[str]
) -> None:
    """Drawing takes longer than a small update, so the regression is drawn at first and then every tenth time."""
    for logger in (logger for logger in loggers if is_a(logger, "TensorBoardLogger")):
        if logger.log_dir not in laid_out:  # TensorBoard takes one layout for each folder
            laid_out.add(logger.log_dir)
            logger.experiment.add_custom_scalars({prefix: _layout(prefix)})
        if regression is not None and (len(regression.x) == 2 or report.update % 10 == 0):
            from lightning_pastacc.reporting.figures import regression_figure  # imports matplotlib

            logger.experiment.add_figure(f"{prefix}/regression", regression_figure(regression), report.update)
        logger.experiment.flush()


def _layout(prefix: str) -> dict[str, list[Any]]:
    estimated, live = (
        [f"{prefix}/{kind}_{part}" for part in ("delta", "low", "high")] for kind in ("estimated", "live")
    )
    return {
        "estimated, interval and actual": ["Multiline", [f"{tag}$" for tag in (*estimated, f"{prefix}/actual_delta")]],
        "estimate with its 95% interval": ["Margin", estimated],
        "during training": ["Margin", live],
    }
