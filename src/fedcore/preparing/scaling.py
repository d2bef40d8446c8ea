"""The last step: from the sites' sums to each number's scale, and each class's weight."""

import math
from collections.abc import Mapping, Sized

import numpy as np

from fedcore.data.dataset import dataset_of
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.preparation import FLAG_SCALE, Feature, Levels, Preparation, Sums, Target
from fedcore.preparing.agreement import revised
from fedcore.preparing.levels import with_levels
from fedcore.preparing.moments import FEWEST_VALUES, Moments
from fedcore.tables import value_key
from fedcore.tables.column import Floats
from fedcore.tables.spelling import quoted

HEAVY_TAIL = 1.6  # root mean square over mean magnitude: 1.25 if normal, 1.41 if exponential
TELLING_GAPS = 0.05
USUAL_WIDTH = 64
MOST_WEIGHT = 20
LEAST_KEPT = 0.05
OTHER_UNIT = 8

BySite = Mapping[str, tuple[float, ...]]


class NoColumns(Refused):
    pass


class Survey:
    """The server's steps after the draft."""

    def with_levels(
        self, found: Mapping[str, Levels], draft: Preparation, job: Job, remarks: list[str]
    ) -> Preparation:
        return with_levels(found, draft, job, remarks)

    def lengths(self, draft: Preparation) -> list[int]:
        """Of a site's sums for each feature or channel, and last for the target."""
        size = len(Moments._fields)
        lengths = [len(f.levels) + 1 if f.kind == "category" else size for f in draft.features]
        return [
            *([size] * draft.shape[0] if _has_channels(draft) else lengths),
            len(draft.target.classes) or size,
        ]

    def with_sums(
        self, found: Mapping[str, Sums], draft: Preparation, job: Job, remarks: list[str]
    ) -> Preparation:
        return with_sums(found, draft, job, remarks)


def _has_channels(draft: Preparation) -> bool:
    return draft.inputs.kind in ("images", "nodes", "graphs")


def gain_for(features: Sized) -> float:
    """With it, one learning rate suits every width."""
    return min(1, math.sqrt(USUAL_WIDTH / max(1, len(features))))


def with_sums(found: Mapping[str, Sums], draft: Preparation, job: Job, remarks: list[str]) -> Preparation:
    columns = [
        dict(zip(found, own, strict=True)) for own in zip(*(s.features for s in found.values()), strict=True)
    ]
    target = scaled_target(draft.target, np.sum([sums.target for sums in found.values()], axis=0), job)
    if _has_channels(draft):
        means, deviations = zip(*(_pooled(channel).spread() for channel in columns), strict=True)
        inputs = draft.inputs.model_copy(
            update={"mean": means, "deviation": tuple(d or 1 for d in deviations)}
        )
        return revised(draft, {}, target=target, inputs=inputs)
    features, left_out = [], {}
    for feature, by_site in zip(draft.features, columns, strict=True):
        if feature.kind == "category":
            counts = np.sum(list(by_site.values()), axis=0).clip(min=0)
            features.append(
                feature.model_copy(update={"shares": tuple((counts[1:] / max(1, counts.sum())).tolist())})
            )
        elif (pooled := _pooled(by_site)).spread()[1]:
            features.append(_scaled(feature, pooled))
            remarks += _compare_units(feature.name, by_site)
        elif (
            min(pooled.rows, pooled.gaps) >= TELLING_GAPS * (pooled.rows + pooled.gaps) > 0
        ):  # ticked or blank
            features.append(feature.model_copy(update={"center": pooled.spread()[0], **_gaps(pooled)}))
        else:
            left_out[feature.name] = (
                "nearly always the same" if pooled.rows else f"no site has {FEWEST_VALUES} values"
            )
    preparation = revised(draft, left_out, target=target, features=features, gain=gain_for(features))
    if preparation.inputs.kind == "table" and not features:
        reasons = "; ".join(f"{quoted(name)}: {why}" for name, why in preparation.left_out[:8])
        raise NoColumns(f"No column is left to learn from ({reasons or 'the tables have no other'}).")
    return preparation


def _pooled(by_site: BySite) -> Moments:
    return Moments(*map(math.fsum, zip(*by_site.values(), strict=True)))


def _scaled(feature: Feature, pooled: Moments) -> Feature:
    is_flag = pooled.total == pooled.squares == pooled.magnitudes  # standardising would magnify a rare one
    heavy = pooled.squares * pooled.rows > (HEAVY_TAIL * pooled.magnitudes) ** 2
    log = heavy and not is_flag and feature.kind == "number" and pooled.spread(log=True)[1] > 0
    center, scale = pooled.spread(log=log)
    return feature.model_copy(
        update={"log": log, "center": center, "scale": FLAG_SCALE if is_flag else scale, **_gaps(pooled)}
    )


def _gaps(pooled: Moments) -> dict[str, object]:
    share = min(1, pooled.gaps / max(1, pooled.rows + pooled.gaps))
    return {"gaps": True, "shares": (share,)} if share >= TELLING_GAPS else {}


def _compare_units(name: str, by_site: BySite) -> list[str]:
    spreads = {site: Moments(*sums).spread() for site, sums in by_site.items()}
    means = {site: mean for site, (mean, deviation) in spreads.items() if mean > 2 * deviation > 0}
    if not means or max(means.values()) <= OTHER_UNIT * min(means.values()):
        return []
    low, high = min(means, key=means.__getitem__), max(means, key=means.__getitem__)
    return [
        f"Column {quoted(name)} is {means[high] / means[low]:,.0f} times as large at site {high} as at "
        f"site {low}. Check that they use the same unit."
    ]


def scaled_target(target: Target, sums: Floats, job: Job) -> Target:
    if target.task != "classification":
        center, scale = Moments(*sums.tolist()).spread()
        if not scale:
            raise Refused(f"Column {quoted(target.name)} is nearly always the same. Choose another --target.")
        return target.model_copy(update={"center": center, "scale": scale})
    counts = sums.clip(min=1)
    weights = (job.balance * counts.max() / counts).clip(1, MOST_WEIGHT)
    update: dict[str, object] = {"weights": tuple(weights.tolist()) if weights.max() > 1 else ()}
    keys = list(map(value_key, target.classes))
    if (key := value_key(dataset_of(job.data).benign or "")) in keys:
        kept = counts.sum() / counts[keys.index(key)] - 1  # as many benign rows as attacks
        update |= {"benign": keys.index(key), "benign_kept": float(np.clip(kept, LEAST_KEPT, 1))}
    return target.model_copy(update=update)
