"""What a row is compared with. It comes from the pooled statistics, so it is the same at every site.

Measured against a site's own rows, a feature that differs only between sites would count for nothing.
"""

import numpy as np
import torch
from torch import Tensor

from fedcore.data import Rows
from fedcore.preparation import Feature, Preparation

SAMPLED = 1000
BACKGROUND = 8  # with only the mean, ranks on heavy-tailed tables stray from those against real rows


def typical_row(rows: Rows, preparation: Preparation) -> Tensor:
    """The mean of the encoded inputs. The generated sets have no pooled statistics, so use their own."""
    if preparation.inputs.kind == "vectors":
        return rows.inputs.mean(dim=0)
    means = [mean * preparation.gain for feature in preparation.features for mean in _means(feature)]
    return torch.tensor(means or preparation.inputs.mean).to(rows.inputs)


def _means(feature: Feature) -> list[float]:
    shares = list(feature.shares) or [0.0] * feature.width
    return shares if feature.kind == "category" else [0.0, *shares][: feature.width]


def background(rows: Rows, preparation: Preparation) -> Tensor:
    """A few made-up rows that cover each feature's range, and have exactly the typical row as their mean."""
    sample = typical_sample(rows, preparation)
    spread = sample[((torch.arange(BACKGROUND) + 0.5) / BACKGROUND * len(sample)).long()]
    if preparation.features:
        random, widths = torch.Generator().manual_seed(0), [feature.width for feature in preparation.features]
        parts = [own[torch.randperm(BACKGROUND, generator=random)] for own in spread.split(widths, dim=1)]
        spread = torch.cat(parts, dim=1)
    return (spread - spread.mean(dim=0)).to(rows.inputs) + typical_row(rows, preparation)


def typical_sample(rows: Rows, preparation: Preparation) -> Tensor:
    """Made-up encoded rows in which each feature alone is spread as over all sites, numbers normally."""
    if preparation.inputs.kind == "vectors":
        return rows.inputs[:SAMPLED].float().cpu()
    even = (torch.arange(SAMPLED) + 0.5) / SAMPLED
    return torch.cat([_spread(feature, even) for feature in preparation.features], dim=1) * preparation.gain


def _spread(feature: Feature, even: Tensor) -> Tensor:
    if feature.kind == "category":
        levels = torch.searchsorted(torch.tensor(np.cumsum(_means(feature))), even.double())
        return torch.eye(feature.width + 1)[levels, :-1]
    gap_share = _means(feature)[-1]
    filled = (even / (1 - gap_share)).clamp(max=1 - 1e-4)
    flags = ((filled < feature.center).float() - feature.center) / feature.scale
    gaps = even >= 1 - gap_share
    values = torch.where(gaps, 0, flags if feature.is_flag else torch.special.ndtri(filled))
    return torch.stack([values, gaps.float()], dim=1)[:, : feature.width]
