"""The first step: which columns are features, of what kind, and what the task is."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from fedcore.data.dataset import dataset_of
from fedcore.defaults import split_data
from fedcore.errors import Refused
from fedcore.job import LISTS, Job
from fedcore.preparation import Feature, Finding, InputSpec, Outline, Preparation, Target, TaskName
from fedcore.preparing.agreement import Mismatch, revised
from fedcore.preparing.moments import FEWEST_VALUES
from fedcore.tables import name_key
from fedcore.tables.spelling import quoted
from fedcore.text import flag, nearest_to, sites_named, suggest

Outlines = Mapping[str, Outline]
Found = Mapping[str, Finding]  # of one column, by site


def draft_from(outlines: Outlines, job: Job, remarks: list[str]) -> Preparation:
    """The majority of rows decides. A site that cannot then supply a column says so, and leaves."""
    if not any(outline.rows >= FEWEST_VALUES for outline in outlines.values()):
        raise Refused(
            f"No site has {FEWEST_VALUES} training rows, and a smaller one gives no statistics. "
            "Add rows, or use fewer --clients."
        )
    if tiny := [site for site, outline in outlines.items() if 0 < outline.rows < FEWEST_VALUES]:
        remarks.append(f"No statistics from {sites_named(tiny)}: under {FEWEST_VALUES} training rows.")
    draft = Preparation(
        format=split_data(job.data)[0],
        inputs=_inputs(outlines, job),
        target=_target(outlines, job),
        rows=sum(outline.rows for outline in outlines.values()),
    )
    names, found = _columns(outlines, job)
    categories = set(map(name_key, dataset_of(job.data).categories))
    features, left_out = [], {}
    for key in sorted(key for key in found if "set aside" not in found[key].values()):
        votes = _votes(found[key], outlines)
        if reason := _unusable(votes) or _too_few_have(key, found, outlines):
            left_out[names[key]] = reason
        else:
            features.append(_feature(names[key], Counter(["text"]) if key in categories else votes))
    return revised(draft, left_out, features=features)


def _inputs(outlines: Outlines, job: Job) -> InputSpec:
    specs = {site: outline.inputs for site, outline in outlines.items()}
    (kind, rank), _ = Counter((spec.kind, len(spec.shape)) for spec in specs.values()).most_common(1)[0]
    for site, spec in specs.items():
        if (spec.kind, len(spec.shape)) != (kind, rank):
            raise Mismatch(site, f"its inputs are of kind '{spec.kind}', and the others' of kind '{kind}'")
    shape = tuple(map(max, zip(*(spec.shape for spec in specs.values()), strict=True)))
    if kind == "images":
        side = job.image_size or min(spec.shape[-1] for spec in specs.values())
        shape = (shape[0], side, side)
    return InputSpec(kind=kind, shape=shape, augment=dataset_of(job.data).augment)


def _target(outlines: Outlines, job: Job) -> Target:
    votes = _votes({site: outline.target[1] for site, outline in outlines.items()}, outlines)
    task: TaskName = "regression" if votes["number"] or votes["date"] else "classification"
    name, event = next(iter(outlines.values())).target[0], job.event or dataset_of(job.data).event
    return Target(name=name, task="survival" if event else job.task or task, event=event)


def _columns(outlines: Outlines, job: Job) -> tuple[dict[str, str], Mapping[str, Found]]:
    names: dict[str, str] = {}
    found: dict[str, dict[str, Finding]] = defaultdict(dict)
    for site, outline in outlines.items():
        for name, finding in outline.columns:
            names.setdefault(name_key(name), name)
            found[name_key(name)][site] = finding
    for option in LISTS if names else ():
        for name in getattr(job, option):
            if name_key(name) not in names:
                advice = suggest(name, names.values())
                raise Refused(f"{flag(option)} names {quoted(name)}, which no site has. {advice}")
    return names, found


def _votes(found: Found, outlines: Outlines) -> Counter[Finding]:
    votes: Counter[Finding] = Counter()
    for site, finding in found.items():
        if finding != "empty" and outlines[site].rows >= FEWEST_VALUES:
            votes[finding] += outlines[site].rows
    return votes


def _unusable(votes: Counter[Finding]) -> str | None:
    if votes["identifier"] + votes["free text"] > votes.total() / 2:
        return "identifiers" if votes["identifier"] > votes["free text"] else "free text"
    return None if votes else "empty"


def _too_few_have(key: str, found: Mapping[str, Found], outlines: Outlines) -> str | None:
    """Of two spellings that split the sites evenly, the first site's is taken for the right one."""
    holders = found[key].keys()
    if 2 * len(holders) > len(outlines):
        return None
    if 2 * len(holders) == len(outlines) and next(iter(outlines)) in holders:
        rivals = (other for other, theirs in found.items() if not theirs.keys() & holders)
        if nearest_to(key, rivals, likeness=0.7):
            return None
    return f"missing at {sites_named(outlines.keys() - holders)}"


def _feature(name: str, votes: Counter[Finding]) -> Feature:
    numbers = votes["number"] + votes["code"]
    if votes["date"] > max(numbers, votes["text"]):
        return Feature(name=name, kind="date")
    is_category = votes["text"] > numbers or (votes["text"] and not votes["number"])
    return Feature(name=name, kind="category" if is_category else "number")
