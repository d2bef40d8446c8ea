"""Double DQN on resources. The paper's joint action grows exponentially, so all sites share one network."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedcore.pieces import Decay, NonNegative
from fedcore.randomness import generator
from fedcore.selection.candidates import Candidates, Floats, Places, filled
from fedcore.selection.draws import Random, highest, part_of, topped_up
from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site

TRAITS, HIDDEN = 3, 16
REPLAY, BATCH, STEPS, RATE, TARGET_EVERY = 2000, 64, 8, 0.05, 10
EMPTY_BATTERY = 0.05
NEW_AT_ONCE = 64


def values(network: Tensor, states: Tensor) -> Tensor:
    """Of passing a site over, and of choosing it. A row of `network` is one hidden unit."""
    weights, biases, heads = torch.split(network, [TRAITS, 1, 2], dim=1)
    return torch.addmm(biases[:, 0], states, weights.T).relu() @ heads


def targets(online: Tensor, target: Tensor, rewards: Tensor, states: Tensor, gamma: float) -> Tensor:
    """The online network picks the next action, and the target network says what it is worth."""
    actions = values(online, states).argmax(dim=1, keepdim=True)
    return rewards + gamma * values(target, states).gather(1, actions)[:, 0]


@SELECTORS.register("ddqn")
@dataclass(kw_only=True)
class DoubleDqn(Selector):
    """Learns to get rows for little time and energy (after Anh et al. 2019). For battery devices."""

    data: NonNegative = 3.0  # the three terms' weights in the reward
    latency: NonNegative = 1.0
    energy: NonNegative = 1.0
    gamma: Decay = 0.5

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        if "online" not in self.state:
            network = torch.tensor(
                generator(self.job.seed, "ddqn").normal(0, 0.3, (HIDDEN, TRAITS + 3))
            ).float()
            self.state |= {"online": network, "target": network, "replay": torch.empty(0, 2 * TRAITS + 2)}
        battery, numbers = filled(candidates.column("battery"), 1), candidates.numbers
        states = np.array(
            [
                _against_usual(candidates.column("examples")),
                _against_usual(candidates.seconds()),
                battery.clip(0, 1),
            ]
        ).T
        self._settle(states, numbers, random)
        worth = values(self.state["online"], torch.from_numpy(states).float()).numpy()
        able = np.flatnonzero(battery > EMPTY_BATTERY if battery.max() > EMPTY_BATTERY else battery >= 0)
        exploration = max(0.1, 0.9 ** (candidates.round - 1))
        greedy = highest((worth[:, 1] - worth[:, 0])[able], part_of(count, 1 - exploration, random), random)
        places = able[topped_up(greedy, min(count, len(able)), len(able), random)]
        for trait in range(TRAITS):
            self.by_site(f"before.{trait}", np.nan, numbers)[numbers[places]] = states[places, trait]
        return candidates.at(places)

    def _settle(self, states: Floats, numbers: Places, random: Random) -> None:
        """A site that is free again has shown what choosing it cost. Passing one over gives nothing."""
        befores = [self.by_site(f"before.{trait}", np.nan, numbers) for trait in range(TRAITS)]
        back = np.flatnonzero(~np.isnan(befores[0][numbers]))
        if not len(back):
            return
        before = np.array([held[numbers[back]] for held in befores]).T[:NEW_AT_ONCE]
        befores[0][numbers[back]] = np.nan
        after, idle = states[back[:NEW_AT_ONCE]], states[random.integers(len(states), size=len(before))]
        rows, seconds, battery = after.T
        rewards = self.data * rows - self.latency * seconds - self.energy * rows * (2 - battery) / 2
        chosen = np.column_stack([before, after, np.ones(len(before)), rewards])
        new = np.concatenate([chosen, np.column_stack([idle, idle, np.zeros((len(idle), 2))])])
        self.state["replay"] = torch.cat([self.state["replay"], torch.from_numpy(new).float()])[-REPLAY:]
        for _ in range(STEPS):
            self._step(self.state["replay"][random.integers(len(self.state["replay"]), size=BATCH)])

    @torch.enable_grad()
    def _step(self, batch: Tensor) -> None:
        before, after, actions, rewards = batch.split([TRAITS, TRAITS, 1, 1], dim=1)
        wanted = targets(self.state["online"], self.state["target"], rewards[:, 0], after, self.gamma)
        online = self.state["online"].clone().requires_grad_()
        loss = torch.nn.functional.huber_loss(values(online, before).gather(1, actions.long())[:, 0], wanted)
        self.state["online"] = (online - RATE * torch.autograd.grad(loss, online)[0]).detach()
        self.remember(steps=self.recall("steps", 0) + 1)
        if self.recall("steps", 0) % TARGET_EVERY == 0:
            self.state["target"] = self.state["online"]


def _against_usual(amounts: Floats) -> Floats:
    """From 0 to 1. Against the very largest, one outlier would make all others look alike."""
    return np.minimum(1, amounts / float(np.quantile(amounts, 0.95)))
