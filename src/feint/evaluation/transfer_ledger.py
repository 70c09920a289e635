"""The final check for examples that were made without asking the model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feint.core.ledger import DRAWS, Ledger
from feint.core.precision import to_widest_float
from feint.core.result import Rows


class TransferLedger(Ledger):
    """Keeps every row's example, whether or not it fools the model, since the attacker could not know.

    So the accuracy is that on the examples as they are returned, whatever the goal and the clean answer.
    """

    def deliver(self, x: Tensor, method: str) -> None:
        """Bring one example for each row within the threat, and score it. Call it once, before `close`."""
        (threat,) = self.threats
        self.adversarial = x = threat.settle(x.nan_to_num(), self.x, self._bounds)
        answers, scores = self._answers(x, DRAWS)
        self.error |= (answers < 0).any(1)
        self.answer, self.margin = answers.mode(1).values, -to_widest_float(self.goal.gain(scores))
        self.held = self._held(answers, slice(None))[:, None]
        self.distance = threat.distance(x, self.x, self._bounds)
        self.method[(self.held[:, 0] <= 0.5).cpu().numpy()] = method
        self._right = to_widest_float(answers == self.labels[:, None]).mean(1)
        if self.goal.reject is not None:  # to be rejected is no win for the attack
            self._right += to_widest_float(answers == self.goal.reject).mean(1) * self.clean

    def close(self, index: np.ndarray) -> Rows:
        return replace(super().close(index), robust=(self._right * ~self.error)[:, None].cpu().numpy())

    def _rescore(self) -> Tensor:
        return torch.zeros_like(self.held)  # no draw had a part in choosing the examples, so `deliver`'s stand
