"""One offline HTML page for a dirpath, a run or a sweep."""

import base64
import io
import math
from importlib.resources import files
from statistics import median
from typing import Any

import jinja2
from matplotlib.figure import Figure

from lightning_pastacc.reporting.figures import figures_of
from lightning_pastacc.reporting.forgetting import forgetting
from lightning_pastacc.reporting.runs import Run

SHOWN = 10  # rows of a table that could be long; the rest is folded away


def render(runs: dict[str, Run]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "percent": _number("{:.2f}%", 100),
        "points": _number("{:+.2f}", 100),
        "fixed": _number("{:.3f}", 1),
    }
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    return template.render(views=[_view(name, run) for name, run in runs.items()], shown=SHOWN)


def _number(form: str, unit: int) -> Any:
    return lambda value: "–" if value is None or math.isnan(value) else form.format(round(unit * value, 6) + 0.0)


def _view(name: str, run: Run) -> dict[str, Any]:
    latest = run.reports[-1]
    classes = latest.change.per_class if latest.change else {}
    checked = [(r.estimated, r.actual) for r in run.reports if r.estimated and r.actual]
    waits = [r.timings["estimate"] for r in run.reports if "estimate" in r.timings]
    passes = list(run.test_seconds.values()) or [r.timings["verify"] for r in run.reports if "verify" in r.timings]
    return {
        "name": name,
        "run": run,
        "latest": latest,
        "figures": {title: _embedded(figure) for title, figure in figures_of(run).items()},
        "worst": sorted(classes, key=lambda label: classes[label].delta),
        "datasets": list(
            forgetting(run.reports).sort_values("forgetting", ascending=False, kind="stable").itertuples()
        ),
        "checked": len(checked),
        "held": sum(estimated.covers(actual.delta) for estimated, actual in checked),
        "error": median(abs(estimated.delta - actual.delta) for estimated, actual in checked) if checked else None,
        "wait": median(waits) if waits else None,
        "full": median(passes) if passes else None,
        "in_sample": sum(r2.values()) / len(r2) if (r2 := run.paper.get("r2")) else None,
    }


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
