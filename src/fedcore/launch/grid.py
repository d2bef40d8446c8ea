"""A comparison: every combination of the repeated options, each with a folder, so that it can resume."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcore.completion import make_job
from fedcore.data.population import Population, Shelf
from fedcore.errors import Refused
from fedcore.job import EXPERIMENT_CLIENTS, Job
from fedcore.programs.plan import make_plan
from fedcore.runs.claim import REPORT, RUNS, finished_summary, objection
from fedcore.sim.devices import DEFAULT_SPEEDS
from fedcore.tables import Reading
from fedcore.vertical.plan import make_vertical_plan

MOST_CELLS = 10_000
LONGEST_NAME = 100

Settings = Mapping[str, Any]
Summary = dict[str, Any]


@dataclass
class Cell:
    job: Job
    name: str
    folder: Path | None = None
    summary: Summary | None = None


class Grid:
    """Every cell is checked, and may be refused, before the first one runs."""

    def __init__(
        self,
        values: Mapping[str, Sequence[Any]],
        seeds: int,
        reading: Reading,
        check: Callable[[Job], None],
        refusing: Callable[[Settings], AbstractContextManager[None]] = lambda _: nullcontext(),
    ) -> None:
        values = _with_seeds(values, seeds)
        if (count := math.prod(map(len, values.values()))) > MOST_CELLS:
            raise Refused(f"This comparison has {count:,} runs; the limit is {MOST_CELLS:,}. Split it up.")
        self.varied = [name for name, given in values.items() if len(given) > 1]
        self.shelf = Shelf(reading)
        self.cells: list[Cell] = []
        for choice in itertools.product(*values.values()):
            settings = dict(zip(values, choice, strict=True))
            with refusing(settings):
                as_given = make_job(settings)
                check(as_given)
                shared = self.shelf.open(as_given)
                job = shared.complete(
                    {"speeds": "equal" if as_given.vertical else DEFAULT_SPEEDS} | settings,
                    EXPERIMENT_CLIENTS,
                )
                (make_vertical_plan if job.vertical else make_plan)(job)
                shared.divide(job)
            if all(job != cell.job for cell in self.cells[-1000:]):
                self.cells.append(Cell(job, self._name(settings)))

    def _name(self, settings: Settings) -> str:
        text = ",".join(f"{name}={settings[name]}" for name in self.varied)
        name = re.sub(r"[^\w.=,-]", "_", text)
        is_clear = len(name) <= LONGEST_NAME and all(name.lower() != cell.name.lower() for cell in self.cells)
        return name if is_clear else f"{name[-LONGEST_NAME:]}-{_digest(text)}"

    def population(self, cell: Cell) -> Population:
        return self.shelf.open(cell.job).divide(cell.job)

    def place(self, out: Path | None, *, simulated: bool) -> None:
        """Give each cell its folder, and its summary if an earlier attempt finished it."""
        if out is None and len(self.cells) > 1:
            stem = "comparison-" + _digest(repr((simulated, [cell.job.to_toml() for cell in self.cells])))
            for number in itertools.count(1):
                if not self._is_finished_in(RUNS / (stem if number == 1 else f"{stem}-{number}"), simulated):
                    return
        if out and self._is_finished_in(out, simulated):
            raise Refused(f"{out} holds a finished run. Choose another --out.")

    def _is_finished_in(self, out: Path, simulated: bool) -> bool:
        self._folder = out
        for cell in self.cells:
            cell.folder = out / cell.name
            cell.summary = finished_summary(cell.job, cell.folder)
            if cell.summary and (cell.summary["virtual_seconds"] is not None) != simulated:
                cell.summary = None
            if not cell.summary and (problem := objection(cell.job, cell.folder, fresh=simulated)):
                raise Refused(f"{cell.folder} {problem}. Choose another --out.")
        return all(cell.summary for cell in self.cells)

    def write_report(self) -> Path | None:
        """Of a finished comparison. A single run has its own."""
        if len(self.cells) == 1 or not any(cell.job.report for cell in self.cells):
            return None
        from fedcore.report.comparison import write_comparison

        return write_comparison([self._folder / cell.name for cell in self.cells], self._folder / REPORT)

    @property
    def summaries(self) -> list[Summary]:
        return [cell.summary for cell in self.cells if cell.summary]


def _with_seeds(values: Mapping[str, Sequence[Any]], seeds: int) -> dict[str, Sequence[Any]]:
    """The seed varies fastest, and the data slowest, so that each set is read once."""
    ordered = {
        name: values[name] for name in sorted(values, key=lambda name: (name != "data", name == "seed"))
    }
    if seeds == 1:
        return ordered
    if len(values.get("seed", ())) > 1:
        raise Refused("--seeds counts on from one --seed, so give that only once.")
    first = make_job({"seed": values.get("seed", [0])[0]}).seed
    return ordered | {"seed": range(first, first + seeds)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
