"""The live view on a terminal: who has joined, progress, score and traffic."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fedcore.cli.display import Instructions, RunDisplay
from fedcore.cli.wording import describe_scores, describe_time
from fedcore.job import Job
from fedcore.text import natural_order, plural, printable

SITES_SHOWN = 12
STATES = {
    "outlined": "online",
    "joined": "online",
    "update": "online",
    "late": "late",
    "overdue": "not answering",
    "rejected": "rejected",
    "quarantined": "quarantined",
    "released": "online",
    "refused": "refused",
    "dropped": "offline",
    "left": "left",
}


@dataclass
class Row:
    state: str = "online"
    examples: int = 0
    updates: int = 0
    seconds: float | None = None


class LiveDisplay(RunDisplay):
    def __init__(self, job: Job, instructions: Instructions, quiet_joins: bool) -> None:
        super().__init__(job, instructions, quiet_joins)
        self._rows: dict[str, Row] = {}
        self._round: Mapping[str, Any] = {}
        self._rounds_done = 0
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, get_renderable=self._render, redirect_stdout=False)

    def __enter__(self) -> Self:
        self._live.start()
        return super().__enter__()

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        with suppress(OSError):
            self._live.stop()

    def say(self, line: str, *, trouble: bool = False) -> None:
        with suppress(OSError):  # Text, not markup: a site's name or reason is only ever text
            self._console.print(Text(printable(line), "yellow" if trouble else ""), soft_wrap=True)

    def show(self, event: Mapping[str, Any]) -> None:
        super().show(event)
        self._rounds_done = event.get("rounds", self._rounds_done)
        if state := STATES.get(event["event"]):
            row = self._rows.setdefault(event["site"], Row())
            row.state, row.examples = state, event.get("examples", event.get("rows", row.examples))
            row.seconds = event.get("seconds", row.seconds)
            row.updates = event.get("updates", row.updates + (event["event"] == "update"))

    def show_round(self, event: Mapping[str, Any]) -> None:
        self._round, self._rounds_done = event, event["round"]

    def _render(self) -> RenderableType:
        """Runs on rich's thread, so it works on copies."""
        rows, latest = dict(self._rows), self._round
        progress = Table.grid(padding=(0, 2))
        progress.add_row(
            Text(f"round {self._rounds_done}/{self.job.rounds}", "bold"),
            ProgressBar(self.job.rounds, self._rounds_done, width=30),
            Text(f"{len(self.online or self.outlined)} of {plural(self.job.clients, 'site')}"),
            Text(describe_time(latest)),
        )
        sites = Table(box=None, pad_edge=False, header_style="dim")
        for heading in ("site", "state", "rows", "updates", "last task"):
            sites.add_column(heading, justify="left" if heading in ("site", "state") else "right")
        troubled_first = sorted(rows, key=lambda name: (rows[name].state == "online", natural_order(name)))
        for name in troubled_first[:SITES_SHOWN]:
            row = rows[name]
            state = Text(row.state, "green" if row.state == "online" else "yellow")
            took = "" if row.seconds is None else f"{row.seconds:.2f} s"
            sites.add_row(Text(name), state, f"{row.examples:,}", f"{row.updates:,}", took)
        more = [Text(f"and {len(rows) - SITES_SHOWN:,} more", "dim")] if len(rows) > SITES_SHOWN else []
        scores = [Text(describe_scores(latest))] if latest else []
        return Group(Text(), *([sites] if rows else []), *more, progress, *scores)
