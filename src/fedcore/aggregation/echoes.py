"""Updates that nearly repeat another site's. Outside sync, colluders' copies land in different buffers."""

import numpy as np
import torch
from numpy.typing import NDArray

from fedcore.aggregation.base import Update
from fedcore.aggregation.conduct import sketch
from fedcore.pieces import Stateful
from fedcore.randomness import derive_seed

REMEMBERED = 40  # updates, or one cohort if that is more
NEAR = 0.9  # a cosine
USUAL = 0.25  # the most that three quarters of all cosines may be, for a near one to be no accident


class Echoes(Stateful):
    def count(self, updates: list[Update]) -> NDArray[np.int64]:
        """For each update, the sites that lately sent nearly the same, its own included.

        Where updates vary in only a few ways, honest ones are often that near, and each counts as one.
        """
        new = {
            "directions": torch.stack(
                [torch.nn.functional.normalize(sketch(u.delta), dim=0) for u in updates]
            ).nan_to_num_(),
            "senders": torch.tensor([derive_seed(0, update.site) for update in updates]),
        }
        for name, own in new.items():
            self.state[name] = torch.cat([self.state.get(name, own[:0]), own])[
                -max(REMEMBERED, len(updates)) :
            ]
        cosines, senders = (
            (new["directions"] @ self.state["directions"].T).numpy(),
            self.state["senders"].numpy(),
        )
        others = np.abs(cosines[(cosines <= NEAR) & (new["senders"].numpy()[:, None] != senders)])
        is_telling = len(others) and np.quantile(others, 0.75) < USUAL
        return np.array([len(set(senders[row])) or 1 if is_telling else 1 for row in cosines > NEAR])
