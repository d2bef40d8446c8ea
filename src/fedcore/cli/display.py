"""Progress on standard error: plain lines, or a live view on a terminal."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from fedcore.cli.wording import (
    describe_job,
    describe_preparation,
    describe_scores,
    describe_time,
    describe_trouble,
)
from fedcore.identity.names import Address
from fedcore.job import Job
from fedcore.text import plural, printable, sites_named

Instructions = Callable[[Address], list[str]]


class PlainDisplay(logging.Handler):
    """While open, it shows the package's log."""

    def __enter__(self) -> Self:
        logger = logging.getLogger("fedcore")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        logger.propagate = False
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("fedcore").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), trouble=record.levelno >= logging.WARNING)

    def say(self, line: str, *, trouble: bool = False) -> None:
        with suppress(OSError):  # a closed pipe or terminal must not end a week's run
            print(printable(line), file=sys.stderr, flush=True)


class RunDisplay(PlainDisplay):
    def __init__(self, job: Job, instructions: Instructions, quiet_joins: bool) -> None:
        super().__init__()
        self.job = job
        self._instructions = instructions
        self._quiet_joins = quiet_joins
        self.online: set[str] = set()
        self.outlined: set[str] = set()

    def show(self, event: Mapping[str, Any]) -> None:
        match event["event"]:
            case "update":
                return
            case "listening":
                address = Address(event["host"], event["port"])
                self.say(f"Serving on {address} ({describe_job(self.job)}). The run is in {event['folder']}")
                for line in [] if event["resumed"] else self._instructions(address):
                    self.say(line)
            case "resumed":
                expecting = (
                    f", once {sites_named(event['expecting'])} had time to return"
                    if event["expecting"]
                    else ""
                )
                self.say(f"Resuming after round {event['rounds']}{expecting}.")
            case "outlined":
                self.outlined.add(event["site"])
                if not self._quiet_joins:
                    count = f"{event['sites']} of {self.job.clients}"
                    self.say(
                        f"Site {event['site']} joined{self._with(event['rows'], 'training row')} ({count})."
                    )
            case "aligned":
                own = ", ".join(f"{party} has {rows:,}" for party, rows in event["rows"].items())
                self.say(f"The parties have {plural(event['shared'], 'row')} in common ({own}).")
            case "prepared":
                for line in describe_preparation(event):
                    self.say(line)
            case "joined":
                self.online.add(event["site"])
                if event["again"] or not (self._quiet_joins or event["site"] in self.outlined):
                    count = f"{len(self.online)} of {self.job.clients}"
                    verb = "is back" if event["again"] else f"joined{self._with(event['examples'], 'row')}"
                    self.say(f"Site {event['site']} {verb} ({count}).")
            case "started":
                self.say(f"Training with {plural(event['sites'], 'site')}.")
            case "explaining":
                self.say(f"Explaining the model at {plural(event['sites'], 'site')}.")
            case "comparing":
                self.say(f"For comparison, {plural(event['sites'], 'site')} will now train alone.")
            case "round":
                self.show_round(event)
            case "dropped" | "left" | "refused":
                self.online.discard(event["site"])
                self.outlined.discard(event["site"])
        if trouble := describe_trouble(event):
            self.say(trouble, trouble=True)

    def _with(self, count: int, noun: str) -> str:
        if self.job.dp:  # then the count has noise in it, or is withheld
            return f" with about {plural(count, noun)}" * (count > 1)
        return f" with {plural(count, noun)}" * (not self.job.vertical)

    def show_round(self, event: Mapping[str, Any]) -> None:
        parts = f"round {event['round']}/{self.job.rounds}", describe_scores(event), describe_time(event)
        self.say("  ".join(filter(None, parts)))


class SimulationDisplay(RunDisplay):
    """A line a second. Devices that come and go are part of the experiment, so they are no news."""

    def __init__(self, job: Job) -> None:
        super().__init__(job, lambda _: [], quiet_joins=True)
        self._next_line = {"round": 0.0, "rejected": 0.0, "unchanged": 0.0, "quarantined": 0.0}

    def show(self, event: Mapping[str, Any]) -> None:
        kind = event["event"]
        if kind == "simulating":
            self.say(f"Simulating {plural(self.job.clients, 'client')} ({describe_job(self.job)}).")
        elif kind in self._next_line and (now := time.monotonic()) >= self._next_line[kind]:
            self._next_line[kind] = now + 1
            super().show(event)
        elif kind in ("aligned", "prepared", "warning", "slowed", "explaining", "comparing"):
            super().show(event)


def display_for(job: Job, instructions: Instructions, *, quiet_joins: bool = False) -> RunDisplay:
    if not sys.stderr.isatty():
        return RunDisplay(job, instructions, quiet_joins)
    from fedcore.cli.live import LiveDisplay

    return LiveDisplay(job, instructions, quiet_joins=True)
