"""A file's bytes, whether or not it is compressed, and their encoding."""

import bz2
import codecs
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import charset_normalizer

from fedcore.errors import BadData

BLOCK_BYTES = 32 * 2**20
MAX_FILE_BYTES = 32 * 2**30


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and _is_visible(name)]
        if len(members) != 1:
            raise BadData(f"{path} holds {len(members)} files. Unpack it, and name the file or the folder.")
        return archive.open(members[0])


def _is_visible(member: str) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(member).parts)


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def plain_name(path: Path) -> Path:
    """The name without its suffix for compression."""
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Whatever goes wrong with the bytes, also while they are read, becomes an error that names the file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadData(f"{path} is over {MAX_FILE_BYTES >> 30} GiB, which is the limit. Use a part of it.")
        opener = OPENERS.get(path.suffix.lower())
        with opener(path) if opener else path.open("rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise BadData(f"Cannot read {path}: {cause}.") from None


def encoding_of(path: Path, given: str | None) -> str:
    if given:
        try:
            "".encode(given)
            return codecs.lookup(given).name
        except LookupError:
            raise BadData(f"There is no --encoding '{given}'. Try utf-8, cp1252 or cp1250.") from None
    with opened(path) as file:
        blocks = iter(lambda: file.read(BLOCK_BYTES), b"")
        block = next(blocks, b"")
        if block.isascii():  # a large file is judged by its first block that can tell
            block = next((later for later in blocks if not later.isascii()), block)
    whole_characters = block.rstrip(bytes(range(128, 256))) if len(block) == BLOCK_BYTES else block
    match = charset_normalizer.from_bytes(whole_characters, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise BadData(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. If it is text, give --encoding.")
    return codecs.lookup(match.encoding).name
