"""The offline examples, and every Python snippet of the README, the docs and the docstrings."""

import doctest
import inspect
import re
import runpy
import sys
from itertools import pairwise

import pytest
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import lightning_pastacc
from tests.kit import ROOT, Model, blobs, same

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "command",
    [
        ["quickstart.py"],
        ["choose_checkpoint.py"],
        ["lightning_cli.py", "fit", "-c", ROOT / "examples/lightning_cli.yaml"],
    ],
    ids=lambda command: command[0],
)
def test_examples_print_estimated_beside_actual(example, command):
    assert re.search(r"^all +897 .*% +[+-]\d.* +[+-]\d+\.\d\d$", example(*command), re.MULTILINE)


def test_four_nights_one_of_them_bad(example):
    printed, adopted = [], []
    for flags in ([], [], ["--bad-labels"], []):
        printed.append(re.search(r"Update \d.*", example("nightly_update.py", "state", *flags))[0])
        adopted.append({name: tensor.clone() for name, tensor in load_file("state/adopted.safetensors").items()})
    assert [line.split(": ")[1] for line in printed] == ["adopt, exact"] * 2 + [
        "reject, exact, rolled back",
        "adopt, exact",
    ]
    assert [same(a, b) for a, b in pairwise(adopted)] == [False, True, False]


@pytest.mark.parametrize("name", lightning_pastacc.__all__)
def test_public_names_describe_their_arguments_and_their_examples_run(name):
    public = getattr(lightning_pastacc, name)
    assert [each for each in inspect.signature(public).parameters if f" {each}: " not in public.__doc__] == []
    (example,) = (test for test in doctest.DocTestFinder().find(public) if test.examples)
    assert doctest.DocTestRunner().run(example).failed == 0


class Validated(Model):
    def val_dataloader(self):
        return DataLoader(blobs(100, 3), 100)

    def validation_step(self, batch):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, capsys):
    names = {
        "model": Model(),
        "new_data": DataLoader(blobs(40), 10),
        "past_test_set": blobs(3000),
        "new_test_set": blobs(50, 3),
    }
    sweep = [{"lr": 2.0**-i} for i in range(8)]
    names |= {"Model": Validated, "sweep": sweep, "candidate": {"lr": 0.1}, "data": DataLoader(blobs(40), 40)}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet, names)
    assert bool(capsys.readouterr().out.strip()) or "print(" not in page.read_text()
