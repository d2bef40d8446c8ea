"""A run's clock, traffic and events, whichever program it runs."""

import statistics
from collections.abc import Callable, Coroutine
from typing import Any

from fedcore.job import SWITCHES, Job
from fedcore.programs.port import Port
from fedcore.programs.progress import Progress
from fedcore.runs.folder import RunFolder
from fedcore.training.objectives import SCORES

FORMAT = 1
Program = Callable[[], Coroutine[Any, Any, dict[str, Any]]]  # it gives the summary


class Logbook:
    def __init__(self, job: Job, folder: RunFolder, port: Port, progress: Progress, *, resumed: bool) -> None:
        self.job, self.folder, self.port, self.progress, self.resumed = job, folder, port, progress, resumed
        self._clock_zero: float | None = None
        self._earlier_bytes = progress.bytes_up, progress.bytes_down

    def start_clock(self) -> None:
        self._clock_zero = self.port.now() - self.progress.seconds
        self.progress.opening_bytes = self.progress.opening_bytes or sum(self.traffic().values())

    def seconds(self) -> float:
        """The run's clock. It stands still while the server is down or waits to start."""
        return self.progress.seconds if self._clock_zero is None else self.port.now() - self._clock_zero

    def traffic(self) -> dict[str, int]:
        up, down = self._earlier_bytes
        return {"bytes_up": up + self.port.bytes_up, "bytes_down": down + self.port.bytes_down}

    def note_costs(self) -> None:
        self.progress.seconds = self.seconds()
        self.progress.bytes_up, self.progress.bytes_down = self.traffic().values()

    def log(self, event: str, **fields: Any) -> None:
        self.folder.log(self._event(event, fields))

    def _event(self, event: str, fields: dict[str, Any]) -> dict[str, Any]:
        return {"event": event, "time": round(self.seconds(), 6), **fields}

    def note_score(self, score: float | None, rounds: int) -> None:
        if self.progress.time_to_goal is None and self.job.goal and (score or 0) >= self.job.goal:
            self.progress.time_to_goal, self.progress.rounds_to_goal = self.seconds(), rounds
            self.progress.bytes_to_goal = sum(self.traffic().values()) - self.progress.opening_bytes

    def summary(self, score: str) -> dict[str, Any]:
        """The keys that every program's has."""
        progress, unset = self.progress, dict.fromkeys(Job.model_fields) | dict.fromkeys(SWITCHES, False)
        round_seconds = [event["seconds"] for event in self.folder.events("round") if "seconds" in event]
        return {
            "format": FORMAT,
            "folder": str(self.folder.path),
            "job": unset | self.job.model_dump(mode="json"),
            "rounds": progress.rounds,
            "updates": progress.updates,
            "rejected": progress.rejected,
            "late": 0,
            "seconds": progress.seconds,
            "virtual_seconds": None,
            "round_seconds": statistics.median(round_seconds) if round_seconds else None,
            "time_to_goal": progress.time_to_goal,
            "rounds_to_goal": progress.rounds_to_goal,
            "bytes_to_goal": progress.bytes_to_goal,
            "score": score,
            **dict.fromkeys(SCORES),
            **(progress.scores or {}),
            **dict.fromkeys(
                ["epsilon", "delta", "privacy_unit", "importance", "accuracy_variance", "stopped"]
            ),
            **progress.details,
            **self.traffic(),
        }
