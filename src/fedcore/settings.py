"""Settings as people give them: in a file and as overrides, with several values for a comparison."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from fedcore.completion import refusing_invalid
from fedcore.errors import Refused
from fedcore.job import FORMAT, LISTS
from fedcore.text import flag


class Repeats(BaseModel):
    """How an experiment is carried out, as opposed to what it is."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    seeds: int = Field(1, ge=1, le=10_000)
    workers: int | None = Field(None, ge=1, le=1024)
    cluster: str | None = None

    @classmethod
    def take_from(cls, values: dict[str, list[Any]]) -> "Repeats":
        given = {name: values.pop(name) for name in cls.model_fields if name in values}
        if repeated := [name for name in given if len(given[name]) > 1]:
            raise Refused(f"Give {flag(repeated[0])} once.")
        with refusing_invalid():
            return cls(**{name: value for name, (value,) in given.items() if value is not None})


def options_from(job_file: Path | None, overrides: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each option that is set. More than one makes a comparison."""
    values: dict[str, list[Any]] = {}
    for key, given in {**(read_job_file(job_file) if job_file else {}), **overrides}.items():
        given = given.tolist() if hasattr(given, "tolist") else given  # from NumPy
        is_several = isinstance(given, (list, tuple, range)) and len(given) and key not in LISTS
        values[key] = [v for n, v in enumerate(given) if v not in given[:n]] if is_several else [given]
    return values


def read_job_file(path: Path) -> dict[str, Any]:
    """The settings in a TOML file. Keys may be spelt as flags are, with hyphens."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Refused(f"Cannot read the job file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Refused(f"The job file {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise Refused(f"The job file {path} is not valid TOML: {error}.") from None
    if not table:
        raise Refused(f"The job file {path} sets nothing. Add settings, or leave the file out.")
    if str(table.pop("format", FORMAT)) != str(FORMAT):
        raise Refused(f"The job file {path} is not in format {FORMAT}. Upgrade fedcore to read it.")
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise Refused(f"The job file {path} sets one option under two spellings. Keep one.")
    return settings
