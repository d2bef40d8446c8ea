"""Writing a file so that a crash leaves the old version or the new one, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, *, mode: int = 0o644, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield a draft to write, then put it durably in place of `path`."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(mode)  # before any content, so that a key is never readable by others
        yield draft
        _sync(draft, os.O_RDWR)
        if keep_old_as and path.exists():
            path.replace(keep_old_as)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if os.name == "posix":  # Windows cannot open a folder
        _sync(path.parent, os.O_RDONLY)


def write_atomically(path: Path, content: str, *, mode: int = 0o644) -> None:
    with replacing(path, mode=mode) as draft:
        draft.write_text(content, encoding="utf-8")


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
