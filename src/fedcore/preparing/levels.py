"""The second step: the values of each category, and the classes."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedcore.data.labels import FEW_CLASSES
from fedcore.data.partitions import NATURAL
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.preparation import MAX_CLASSES, Levels, Preparation
from fedcore.preparing.agreement import OFF_THE_POINT, Mismatch, revised
from fedcore.preparing.moments import COMMON
from fedcore.tables import value_key
from fedcore.tables.spelling import quoted
from fedcore.text import listing, natural_order, sites_named

MOST_LEVELS = 256

Held = Mapping[str, Sequence[str]]  # one column's values, by site


def with_levels(found: Mapping[str, Levels], draft: Preparation, job: Job, remarks: list[str]) -> Preparation:
    for site, levels in found.items():
        if len(levels.features) != len(draft.features):
            raise Mismatch(site, OFF_THE_POINT)
    if job.partition not in (None, NATURAL):  # then the sites differ on purpose
        remarks = []
    features, left_out, target = [], {}, draft.target
    for place, feature in enumerate(draft.features):
        values = _union(feature.name, {site: own.features[place] for site, own in found.items()}, remarks)
        if feature.kind == "category" and not values:
            left_out[feature.name] = f"no value occurs {COMMON} times at a site"
        else:
            features.append(feature.model_copy(update={"levels": _in_order(values[:MOST_LEVELS])}))
    if target.task == "classification":
        held = {site: levels.classes for site, levels in found.items()}
        _check_coding(target.name, held)
        classes = _in_order(_union(target.name, held, remarks))
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise Refused(
                f"Classification needs from 2 to {MAX_CLASSES:,} classes, and column {quoted(target.name)} "
                f"has {len(classes):,} at all sites together. Choose another --target."
            )
        if len(classes) <= FEW_CLASSES and all(len(own) < len(classes) for own in held.values()):
            remarks.append(
                f"No site has all the classes of {quoted(target.name)} ({listing(classes, FEW_CLASSES)}). "
                "Check that the sites code them in the same way."
            )
        target = target.model_copy(update={"classes": classes})
    return revised(draft, left_out, features=features, target=target)


def _holders(held: Held) -> Counter[str]:
    return Counter(key for values in held.values() for key in set(map(value_key, values)))


def _apart(held: Held) -> list[str]:
    """The sites that share no value with any other."""
    holders = _holders(held)
    return [site for site, values in held.items() if all(holders[value_key(value)] == 1 for value in values)]


def _union(name: str, held: Held, remarks: list[str]) -> list[str]:
    """Those that most sites have come first, each in the spelling that most sites use."""
    telling = {site: values for site, values in held.items() if len(values) > 1}
    if len(telling) > 1 and (apart := _apart(telling)):
        remarks.append(
            f"Column {quoted(name)} has no value in common between {sites_named(apart)} and the others. "
            "Check that they write it in the same way."
        )
    holders, spellings = _holders(held), Counter(value for values in held.values() for value in values)
    commonest = {value_key(value): value for value, _ in reversed(spellings.most_common())}
    return [commonest[key] for key in sorted(holders, key=lambda key: (-holders[key], key))]


def _check_coding(name: str, held: Held) -> None:
    """Numbers against words, or M and B against malignant and benign, would double the classes."""
    for site in reversed(_apart(held)):
        theirs = {value for other in held if other != site for value in held[other]}
        own, others = set(map(value_key, held[site])), set(map(value_key, theirs))
        numeric = [{key.lstrip("-").isdecimal() for key in keys} for keys in (own, others)]
        matches = [[b for b in others if a.startswith(b) or b.startswith(a)] for a in own]
        shortened = (
            len(own) > 1 and all(len(m) == 1 for m in matches) and len({m[0] for m in matches}) == len(own)
        )
        if numeric in ([{True}, {False}], [{False}, {True}]) or (shortened and numeric[0] == {False}):
            raise Mismatch(
                site,
                f"its column {quoted(name)} has the classes {listing(held[site])}, where the other sites "
                f"have {listing(theirs)}. Write them in the same way",
            )


def _in_order(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(values, key=lambda value: natural_order(value_key(value))))
