from pathlib import Path

import pytest

from lightning_pastacc import Gate, PastAccuracy, Probe
from lightning_pastacc.reporting.cli import main
from lightning_pastacc.reporting.page import render
from lightning_pastacc.reporting.runs import Run
from tests.kit import blobs, mislabelled, network, step

HOSTILE = "<script>$\\frac$</script>"


@pytest.fixture
def engine():
    model, engine = network(), PastAccuracy({HOSTILE: blobs()}, method=Probe(100), gate=Gate(0.01), dirpath="state")
    engine.prepare(model)
    engine.estimate(step(model, mislabelled(blobs(50))))
    engine.verify(model)
    return engine


def test_the_page_is_offline_and_starts_with_the_verdict(engine):
    main(["state"])
    page = Path("state/report.html").read_text()
    assert page.index("Update 1: reject") < page.index(f"<b>{engine.report.actual}</b>") < page.index("<img")
    assert "http" not in "".join(part for part in page.split('"') if not part.startswith("data:"))


def test_names_stay_text(engine):
    page = render({HOSTILE: Run(HOSTILE, {"probe": engine.history}, (HOSTILE,) * 4)})
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") >= 6


def test_a_folder_with_nothing_to_show_is_named():
    with pytest.raises(SystemExit, match="No updates are recorded under nowhere"):
        main(["nowhere"])
    Path("run.json").write_text("{")
    with pytest.raises(SystemExit, match="damaged"):
        main(["."])
