"""An aggregator of one's own: fedcore bench --aggregator examples/own_rule.py:clipped_mean:times=2"""


def clipped_mean(updates, times=1.5):
    """The mean, after shortening any update that is more than `times` the median length."""
    lengths = updates.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return (updates * (times * lengths.median() / lengths).clamp(max=1)).mean(dim=0)
