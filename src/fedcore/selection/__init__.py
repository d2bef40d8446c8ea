"""Choosing which sites train next, and on what terms."""

from fedcore.selection import after_training as after_training
from fedcore.selection import balanced as balanced
from fedcore.selection import by_delay as by_delay
from fedcore.selection import by_labels as by_labels
from fedcore.selection import by_loss as by_loss
from fedcore.selection import by_speed as by_speed
from fedcore.selection import chance as chance
from fedcore.selection import clusterfl as clusterfl
from fedcore.selection import compass as compass
from fedcore.selection import csafl as csafl
from fedcore.selection import ddqn as ddqn
from fedcore.selection import fedat as fedat
from fedcore.selection import hybrid as hybrid
from fedcore.selection import incentives as incentives
from fedcore.selection import oort as oort
from fedcore.selection import safa as safa
from fedcore.selection import trust as trust
from fedcore.selection.candidates import Candidates
from fedcore.selection.pacer import Pacer
from fedcore.selection.selector import SELECTORS, Question, Selector
from fedcore.selection.site import Site

__all__ = ["SELECTORS", "Candidates", "Pacer", "Question", "Selector", "Site"]
