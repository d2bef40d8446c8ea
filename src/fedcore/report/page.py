"""One self-contained HTML file. It has no script, and Jinja escapes every text."""

import base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jinja2

from fedcore.errors import FedcoreError, Refused
from fedcore.files import replacing
from fedcore.report.canvas import Picture, styled
from fedcore.runs.claim import FIGURES, REPORT
from fedcore.text import printable

OURS = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'"  # the page's security policy
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("fedcore.report", "."), autoescape=True)
_TEMPLATES.filters["printable"] = printable


class Table(NamedTuple):
    title: str
    caption: str
    rows: Sequence[Sequence[str]]  # the first is the header
    words: int = 1  # how many columns, from the left, are not numbers


class Listing(NamedTuple):
    caption: str
    text: str


class Section(NamedTuple):
    title: str
    notes: Sequence[str]
    parts: Sequence[Picture | Table | Listing | None]


class Page(NamedTuple):
    title: str
    subtitle: str
    sections: Sequence[Section]
    headlines: Mapping[str, str] = {}
    alerts: Sequence[str] = ()
    is_live: bool = False


def check_replaceable(path: Path, *beside: Path) -> None:
    """A page, and the files that go with it, replace only an earlier page of ours."""
    with suppress(OSError), path.open("rb") as file:
        if OURS in file.read(512):
            return
    if taken := [own for own in (path, *beside) if own.exists()]:
        raise Refused(f"{taken[0]} is there already, and fedcore did not write it. Choose another --out.")


def write_page(path: Path, compose: Callable[[], Page]) -> Path:
    """Its figures also go beside it, as PNG and SVG."""
    figures = path.with_name(FIGURES if path.name == REPORT else f"{path.stem}-{FIGURES}")
    with styled():
        page = compose()
        pictures = [part for section in page.sections for part in section.parts if isinstance(part, Picture)]
        files = {picture.name: picture.render() for picture in pictures}
    sources = {name: base64.b64encode(formats["svg"]).decode() for name, formats in files.items()}
    try:
        figures.mkdir(parents=True, exist_ok=True)
        for name, formats in files.items():
            for suffix, content in formats.items():
                (figures / f"{name}.{suffix}").write_bytes(content)
        with replacing(path) as draft:
            draft.write_text(_TEMPLATES.get_template("page.html").render(page=page, sources=sources), "utf-8")
    except OSError as error:
        raise FedcoreError(
            f"Cannot write {path}: {error.strerror}. `fedcore report` can write it later."
        ) from None
    return path
