"""What a run keeps to itself when its accounting counts on secret cohorts.

Who answered would show in a site's counts, but also in the size of a round and in how long it took.
"""

from typing import Any

TELLING_EVENTS = frozenset({"update", "late", "overdue", "deadline", "rejected", "waiting"})
TELLING_FIELDS = frozenset({"time", "seconds", "updates", "bytes_up", "bytes_down"})
TELLING_RESULTS = (
    *("updates", "rejected", "late", "participation", "round_seconds"),
    *("bytes_up", "bytes_down", "bytes_to_goal"),
)


def discreet_event(event: dict[str, Any]) -> dict[str, Any] | None:
    if event["event"] == "waiting" and event["needed"] > 0:  # before a draw
        event = event | {"training": [], "silent": []}
    elif event["event"] in TELLING_EVENTS:
        return None
    return {key: value for key, value in event.items() if key not in TELLING_FIELDS}


def discreet_summary(summary: dict[str, Any]) -> dict[str, Any]:
    return summary | dict.fromkeys(TELLING_RESULTS) | {"per_client": {}}
