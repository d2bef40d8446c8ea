"""Small helpers for text that people read."""

import difflib
from collections.abc import Collection, Iterable


def printable(text: str) -> str:
    """Escape control characters, so that a peer's text cannot steer a terminal or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the nearest choice, or all of them."""
    known = list(choices)
    if nearest := nearest_to(word, known):
        return f"Did you mean '{nearest}'?"
    return f"Choose from: {listing(known, most=30)}." if known else "It takes none."


def nearest_to(word: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    known = {choice.lower(): choice for choice in sorted(choices)}
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=likeness)
    return known[nearest[0]] if nearest else None


def natural_order(name: str) -> tuple[bool, int, str]:
    """A sort key that puts site 2 before site 10."""
    return not name.isdecimal(), len(name) if name.isdecimal() else 0, name


def listing(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names, key=natural_order)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest


def sites_named(names: Collection[str]) -> str:
    return f"site{'s' * (len(names) > 1)} {listing(names)}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def summarise(error: BaseException) -> str:
    """An exception's type and first line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"
