"""The search on one clip: which attacks run, and under which bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from feint.attacks.gradient import BIM, PGD
from feint.attacks.speech import CarliniWagnerAudio
from feint.attacks.speech.goals import Hearing
from feint.core import sound
from feint.core.attack import Attack
from feint.core.norms import Linf
from feint.core.random import derive
from feint.core.run import search
from feint.core.sound import FULL_SCALE, peak
from feint.core.threat import Bounds, Threat
from feint.core.threats.loudness import Loudness
from feint.evaluation.tasks.ledger import TaskLedger

if TYPE_CHECKING:
    from feint.evaluation.tasks.speech.task import SpeechTask

_DEFAULT = CarliniWagnerAudio()
_EXACT = CarliniWagnerAudio(steps=100, step_size=0.05, smooth=False)
_STANDARD = (_DEFAULT, PGD(loss="margin"), BIM(loss="margin"), _EXACT)
PLANS = {
    "quick": (replace(_DEFAULT, steps=60),),
    "standard": _STANDARD,
    "thorough": (*_STANDARD, CarliniWagnerAudio(1500, 0.3, smooth=True), replace(_EXACT, steps=1000)),
}
"""The attacks of each effort. Carlini and Wagner's sets out from the best example so far."""
_FIRST_BOUNDS = (0.1, 1)  # shares of the clip's peak
_FIRST_CUT, _LAST_CUT = 8, 1  # decibels


class _Box(Linf):
    """A bound of whole steps around a waveform on the 16-bit grid."""

    def on_grid(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        return sound.on_grid(x)


@dataclass
class ClipSearch:
    task: SpeechTask
    ledger: TaskLedger
    at: int
    goal: Hearing
    tell: Callable[[str, float], None]

    def run(self, attacks: tuple[Attack, ...]) -> None:
        threat = self.ledger.threat
        for attack in attacks:
            if threat.eps is not None:
                if self._attempt(attack, reach(threat, self._x)):
                    return
            elif isinstance(attack, CarliniWagnerAudio):
                self._quieten(attack)

    @property
    def _x(self) -> Tensor:
        return self.ledger.x[self.at]

    @property
    def _found(self) -> int:
        """The peak of the quietest change that meets the goal, in steps, or 0 while there is none."""
        return round(peak(self.ledger.examples[self.at] - self._x) * FULL_SCALE)

    def _quieten(self, attack: CarliniWagnerAudio) -> None:
        """Find an example under a loose bound, then tighten it after each success, and by less after each failure."""
        for share in _FIRST_BOUNDS:
            if not self._found:
                self._attempt(attack, math.ceil(share * (peak(self._x) or 1) * FULL_SCALE))
        cut, brief = float(_FIRST_CUT), replace(attack, steps=math.ceil(attack.steps / 4))
        while cut >= _LAST_CUT and (found := self._found) > 1:
            self._attempt(brief, max(1, math.floor(found * 10 ** (-cut / 20))))
            cut /= 2 if self._found == found else 1

    def _attempt(self, attack: Attack, steps: int) -> bool:
        """Run `attack` within so many steps of the grid, and say whether there is nothing more to gain."""
        ledger, at, task, device = self.ledger, self.at, self.task, self.task.device
        if steps == 0 or at not in ledger.open():
            return True
        smooth = isinstance(attack, CarliniWagnerAudio) and attack.smooths(self.goal)
        oracle = task.ears.oracle(self.goal, len(self._x), task.cost, smooth)
        forward, passes, alive = oracle.forward, 0, False
        most = getattr(attack, "steps", 1) * getattr(attack, "restarts", 1) + 1

        def watched(x: Tensor) -> Tensor:
            nonlocal passes
            self.tell(attack.name, min(passes / most, 1))
            passes += 1
            if x.requires_grad and not alive:
                x.register_hook(notice)
            return forward(x)

        def notice(gradient: Tensor) -> None:
            nonlocal alive
            alive = bool(gradient.nan_to_num(0, 0, 0).any())

        found = search(
            attack,
            replace(oracle, forward=watched),
            _Box(steps / FULL_SCALE),
            self._x[None].to(device),
            self.goal,
            derive(ledger.keys[at : at + 1], attack.name),
            state={"start": ledger.examples[at][None].to(device)},
        )
        ledger.charge([at], int(found.forward), int(found.backward))
        ledger.submit([at], [found.x[0]], attack.name)
        if torch.isposinf(found.gain) or not (alive or found.gain > 0):  # with no gradient, nothing was searched
            ledger.fail([at])
        return bool(found.gain > 0)


def distance(threat: Threat, change: float, clean: Tensor) -> float:
    """The distance of a change with this peak."""
    return change / peak(clean) if isinstance(threat, Loudness) else change


def reach(threat: Threat, clean: Tensor) -> int:
    """The most steps of the grid that the budget allows."""
    steps = round(min(threat.radius / distance(threat, 1, clean), 2) * FULL_SCALE)
    return steps - (distance(threat, steps / FULL_SCALE, clean) > threat.radius)
