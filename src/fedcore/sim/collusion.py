"""Showing the honest updates to attackers that need them."""

from collections import deque

import torch
from torch import Tensor

from fedcore.attacks import attack_of
from fedcore.client.orders import Outcome
from fedcore.job import Job
from fedcore.layout import Layout
from fedcore.sim.backlog import Backlog, Work


class Collusion:
    """They see the last --per-round tasks that were handed out. In sync, those are the round's cohort."""

    def __init__(self, job: Job, layout: Layout, backlog: Backlog) -> None:
        self._attack, self._layout, self._backlog = attack_of(job), layout, backlog
        self._attackers = self._attack.attackers(job)
        self._recent: deque[Work] = deque(maxlen=job.per_round)
        self._forged: Tensor | None = None

    def observe(self, work: Work) -> None:
        self._recent.append(work)
        self._forged = None

    def sent(self, work: Work, outcome: Outcome) -> Outcome:
        """What really goes to the server. The server overwrites it, so the attackers keep the original."""
        start, trained = work.request.weights, outcome.tensors
        if work.request.share not in self._attackers:
            return outcome._replace(tensors={name: tensor.clone() for name, tensor in trained.items()})
        if self._forged is None:
            seen = [other for other in self._recent if other.wanted]
            honest = sorted(
                (w for w in seen if w.request.share not in self._attackers), key=lambda w: w.request.share
            )
            # With no honest client in sight, an attacker's own training stands in.
            deltas = [
                self._layout.change(self._backlog.outcome(w).tensors, w.request.weights)
                for w in honest or [work]
            ]
            self._forged = self._attack.collude(torch.stack(deltas), len(seen) - len(honest))
        return outcome._replace(tensors=self._layout.changed_by(self._forged, start, trained))
