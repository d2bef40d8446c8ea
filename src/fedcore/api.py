"""`fedcore.simulate`."""

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcore.errors import FedcoreError
from fedcore.launch.comparison import check_simulation, simulate_grid
from fedcore.launch.grid import Grid, Summary
from fedcore.results import MEASURES, over_seeds, spread
from fedcore.runs.claim import EVENTS, REPORT
from fedcore.settings import Repeats, options_from
from fedcore.tables import Reading

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, repr=False)
class Result:
    """Every data frame starts with the options that vary. A field of the same name gets `own_` in front."""

    summaries: list[Summary]
    varied: Sequence[str]
    report: Path | None  # of the run, or of the comparison

    @property
    def summary(self) -> Summary:
        """summary.json of the only run."""
        if len(self.summaries) > 1:
            raise FedcoreError(f"There are {len(self.summaries)} runs. Use .summaries, .runs or .table.")
        return self.summaries[0]

    @cached_property
    def runs(self) -> "DataFrame":
        """A row for each run."""
        return self._frame(lambda run: [{k: v for k, v in run.items() if not isinstance(v, (dict, list))}])

    @cached_property
    def rounds(self) -> "DataFrame":
        """A row for each round of each run: virtual time, bytes, loss and the live score."""
        return self.events("round")

    @cached_property
    def per_client(self) -> "DataFrame":
        """A row for each client of each run."""
        return self._frame(lambda run: [{"client": name, **own} for name, own in run["per_client"].items()])

    @cached_property
    def table(self) -> "DataFrame":
        """A row for each setting, with the mean of each measure over the seeds, and its `_std`."""
        import pandas

        names, rows = [name for name in self.varied if name != "seed"], []
        for values, runs in over_seeds(self.summaries, self.varied).items():
            row = dict(zip(names, values, strict=True)) | {"seeds": len(runs)}
            if runs[0]["job"]["goal"]:
                row["reached_goal"] = sum(run["time_to_goal"] is not None for run in runs)
            for key in (measure.key for measure in MEASURES):
                if found := spread(runs, key):
                    row |= {key: found.mean, f"{key}_std": found.deviation}
            rows.append(row)
        return pandas.DataFrame(rows)

    def events(self, kind: str) -> "DataFrame":
        """A row for each event of one kind, such as `update`, `late` or `rejected`."""

        def read(run: Summary) -> list[dict[str, Any]]:
            with Path(run["folder"], EVENTS).open(encoding="utf-8") as lines:
                return [event for event in map(json.loads, lines) if event.pop("event") == kind]

        return self._frame(read)

    def _frame(self, rows_of: Any) -> "DataFrame":
        import pandas

        rows = []
        for run in self.summaries:
            options = {name: run["job"][name] for name in self.varied}
            for row in rows_of(run):
                rows.append(options | {f"own_{key}" if key in options else key: row[key] for key in row})
        return pandas.DataFrame(rows)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table.to_html()


def simulate(
    job: str | os.PathLike[str] | None = None,
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    **options: Any,
) -> Result:
    """Run a job on a virtual clock.

        result = fedcore.simulate(data="digits", mode=["sync", "semi-async"], seeds=5, goal=0.9)
        result.table

    Args:
        job: A TOML file, whose settings `options` override.
        out: The run's folder, or the folder of a comparison's runs. By default under runs/.
        options: Any option of `fedcore simulate`, with underscores. A list compares its values.
    """
    values = options_from(None if job is None else Path(job), options)
    repeats = Repeats.take_from(values)
    grid = Grid(values, repeats.seeds, Reading(encoding=encoding, sheet=sheet), check_simulation)
    grid.place(None if out is None else Path(out), simulated=True)
    list(simulate_grid(grid, repeats.workers, repeats.cluster, lambda _: nullcontext(lambda _: None)))
    return Result(grid.summaries, grid.varied, grid.write_report() or _own_report(grid.summaries[0]))


def _own_report(summary: Summary) -> Path | None:
    return Path(summary["folder"], REPORT) if summary["job"]["report"] else None
