"""Finding a published set's files, compressed or not."""

from pathlib import Path

from fedcore.errors import BadData


def files_like(path: Path, pattern: str) -> list[Path]:
    """`path` if it is a file; otherwise the matching files anywhere under it, each once."""
    from fedcore.tables.source import plain_name

    if not path.is_dir():
        return [path]
    found = {plain_name(file): file for file in sorted(path.rglob(pattern + "*"), reverse=True)}
    files = sorted(
        file
        for name, file in found.items()
        if (name.match(pattern) or file.match(pattern)) and name.name[0] != "."
    )
    if not files:
        raise BadData(f"{path} has no file like {pattern}. `fedcore data fetch` says how to get the set.")
    return files


def one_file_like(path: Path, pattern: str) -> Path:
    first, *others = files_like(path, pattern)
    if others:
        raise BadData(f"{path} has both {first} and {others[0]}. Name the folder of one set.")
    return first
