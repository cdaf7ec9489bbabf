"""What the benchmarks share at either end: their options, and their tables and JSON."""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from d2f_ext.cli.devices import usable_device
from d2f_ext.cli.doctor import describe_device

Row = dict[str, Any]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=usable_device, default=default)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 100 else f"{value:,.0f}"
    return "" if value is None else str(value)


class Report:
    """Prints each table as Markdown as soon as it is complete."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.path: Path | None = arguments.json
        machine = f"{arguments.device}: {describe_device(arguments.device)}"
        self.results: Row = {"machine": machine, "torch": torch.__version__, "tables": {}}
        print(f"{machine}; torch {torch.__version__}\n", flush=True)

    def table(self, title: str, measurements: Iterable[Row]) -> None:
        """Notes each row on stderr as it comes, so that a run that is cut off loses little."""
        rows = []
        for row in measurements:
            print("measured:", *map(cell, row.values()), file=sys.stderr, flush=True)
            rows.append(row)
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[cell(row.get(column)) for column in columns] for row in rows]
        lines = [f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells)]
        print(title, "", *lines, "", sep="\n", flush=True)
        self.results["tables"][title] = rows
        if self.path is not None:
            self.path.write_text(json.dumps(self.results, indent=1) + "\n", encoding="utf-8")
