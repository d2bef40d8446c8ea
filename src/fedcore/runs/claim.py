"""Choosing a run's folder and locking it, without ever taking another run's."""

import itertools
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from fedcore.completion import make_job
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.settings import read_job_file
from fedcore.text import flag

RUNS = Path("runs")
JOB = "job.toml"
EVENTS = "events.jsonl"
SUMMARY = "summary.json"
EXPLANATION = "explanation.json"
REPORT = "report.html"
FIGURES = "figures"
MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
LEDGER = "ledger.jsonl"
BUDGET = "budget.jsonl"
LOCK = ".lock"


def claim(job: Job, out: Path | None, *, fresh: bool = False) -> tuple[Path, BaseFileLock]:
    """`out`; or else this job's newest unfinished folder under runs/, or a new one."""
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            return out, _lock_for(job, out, fresh)
        for path in sorted((file.parent for file in RUNS.glob(f"*/{JOB}")), reverse=True):
            if objection(job, path, fresh=fresh) is None:
                try:
                    return path, _lock_for(job, path, fresh)
                except Refused:
                    continue
        return claim(job, _new_folder(job))
    except OSError as error:
        raise Refused(
            f"Cannot use {out or RUNS} for the run: {error.strerror}. Choose another --out."
        ) from None


def objection(job: Job, path: Path, *, fresh: bool = False) -> str | None:
    """Why `job` may not write in `path`. A `fresh` run does not go on from a checkpoint."""
    if (path / SUMMARY).exists():
        return "holds a finished run"
    if fresh and any(path.glob("checkpoint*")):
        return "holds an unfinished run over the network"
    if not (path / JOB).exists() or not (path / EVENTS).exists():
        foreign = [
            name for name in (JOB, EVENTS, MODEL, CHECKPOINT, LEDGER, BUDGET) if _has_content(path / name)
        ]
        return f"already has a {foreign[0]}" if foreign else None
    try:
        theirs = make_job(read_job_file(path / JOB))
    except Refused:
        return f"has a {JOB} that this version cannot read"
    if different := job.differences(theirs):
        settings = ", ".join(f"{flag(key)} {getattr(theirs, key)}" for key in different)
        return f"holds an unfinished run of another job, with {settings}"
    return None


def finished_summary(job: Job, path: Path) -> dict[str, Any] | None:
    """The summary in `path`, if it is this job's."""
    if not (path / SUMMARY).exists() or not (path / JOB).exists():
        return None
    if job != make_job(read_job_file(path / JOB)):
        return None
    summary: dict[str, Any] = json.loads((path / SUMMARY).read_text(encoding="utf-8"))
    return summary


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _lock_for(job: Job, path: Path, fresh: bool) -> BaseFileLock:
    lock = FileLock(path / LOCK, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise Refused(f"Another server is using {path}. Stop it, or choose another --out.") from None
    if problem := objection(job, path, fresh=fresh):
        lock.release()
        raise Refused(f"{path} {problem}. Choose another --out.")
    return lock


def _new_folder(job: Job) -> Path:
    stem = re.sub(r"[^\w-]", "-", f"{datetime.now():%Y%m%d-%H%M%S}-{job.mode}")
    for number in itertools.count(1):
        path = RUNS / (stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        return path
    raise AssertionError
