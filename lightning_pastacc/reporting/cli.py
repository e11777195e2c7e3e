"""Make one offline HTML page from a monitor's dirpath, a run of pastacc, or a sweep."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from lightning_pastacc.core.files import write_atomically
from lightning_pastacc.core.history.store import StoreError
from lightning_pastacc.reporting.page import render
from lightning_pastacc.reporting.runs import find_runs


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("pastacc-report", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("-o", "--output", type=Path, help="the page to write (default: DIR/report.html)")
    args = parser.parse_args(arguments)
    output = args.output or args.folder / "report.html"
    try:
        if not (runs := find_runs(args.folder)):
            sys.exit(f"No updates are recorded under {args.folder}. Give a dirpath, or the folder of a run or sweep.")
        write_atomically(output, render(runs).encode())
    except (StoreError, OSError) as error:
        sys.exit(str(error))
    print(output)


if __name__ == "__main__":
    main()
