"""Attackers for experiments. Only `bench` and `simulate` ever make a site one."""

from fedcore.attacks import alone as alone
from fedcore.attacks import colluding as colluding
from fedcore.attacks.attack import ATTACKS, Attack, attack_of

__all__ = ["ATTACKS", "Attack", "attack_of"]
