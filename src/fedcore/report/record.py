"""What a run's folder says of it, finished or not."""

import tomllib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from fedcore.errors import Refused
from fedcore.results import SCORE_NAMES
from fedcore.runs.claim import EVENTS, EXPLANATION, JOB, SUMMARY

NEWEST_FORMAT = 1

Event = dict[str, Any]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Record:
    job_text: str
    job: dict[str, Any]
    events: dict[str, list[Event]]  # by kind
    summary: dict[str, Any]  # empty until the run has finished
    explanation: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, *, only_rounds: bool = False) -> "Record":
        events: dict[str, list[Event]] = defaultdict(list)
        try:
            job_text = (folder / JOB).read_text(encoding="utf-8")
            with (folder / EVENTS).open("rb") as lines:
                for line in lines:
                    if not (only_rounds and line.startswith(b'{"event": "update"')):
                        with suppress(ValueError):  # the run may be writing it
                            event = orjson.loads(line)
                            events[event["event"]].append(event)
            summary, explanation = _json(folder / SUMMARY), _json(folder / EXPLANATION)
            return cls(job_text, tomllib.loads(job_text), events, summary, explanation)
        except OSError as error:
            raise Refused(
                f"Cannot read {error.filename}: {error.strerror}. Name a run's whole folder."
            ) from None
        except (ValueError, KeyError, TypeError):
            raise Refused(f"A file in {folder} is damaged. Copy the run's folder again.") from None

    @property
    def is_simulated(self) -> bool:
        return bool(self.events["simulating"])

    @property
    def clock(self) -> str:
        return "simulated seconds" if self.is_simulated else "seconds"

    @property
    def score(self) -> str:
        followed = (name for event in self.events["round"][-1:] for name in SCORE_NAMES if name in event)
        return str(self.summary.get("score") or next(followed, "accuracy"))

    def column(self, kind: str, field: str) -> Floats:
        """With NaN where an event lacks it."""
        return np.array([event.get(field) for event in self.events[kind]], np.float64)

    @property
    def traffic(self) -> Floats:
        """Both ways, by the end of each round."""
        return self.column("round", "bytes_up") + self.column("round", "bytes_down")


def _json(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = orjson.loads(path.read_bytes()) if path.exists() else {"format": 0}
    if content.pop("format") > NEWEST_FORMAT:
        raise Refused(f"{path} was written by a newer fedcore. Upgrade to read it.")
    return content
