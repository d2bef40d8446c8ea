"""What the server's three steps share: `columns`, `levels` and `scaling`.

Each turns the sites' findings and the draft so far into a fuller draft, and may add to a list of remarks.
"""

from collections.abc import Mapping

from fedcore.preparation import MAX_VALUE_LENGTH, Preparation

OFF_THE_POINT = "its findings do not answer the question"


class Mismatch(Exception):
    """One site's data cannot be reconciled with the others'."""

    def __init__(self, site: str, reason: str) -> None:
        super().__init__(reason)
        self.site, self.reason = site, reason


def revised(draft: Preparation, left_out: Mapping[str, str], **changes: object) -> Preparation:
    reasons = ((name, reason[:MAX_VALUE_LENGTH]) for name, reason in left_out.items())
    return Preparation.model_validate(dict(draft) | changes | {"left_out": (*draft.left_out, *reasons)})
