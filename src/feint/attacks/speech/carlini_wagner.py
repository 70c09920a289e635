"""Carlini and Wagner's attack on speech to text."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.losses import margin
from feint.core.rows import length, spread
from feint.core.run import Run

_WINDOW, _HOP = 256, 64
_NEIGHBOURS = (9, 5)  # frequencies and frames that share one estimate of the gradient's power
_MEMORY = 0.7
_HALVED_AFTER = 45  # steps
_LAST_SHARE = 0.3


@dataclass(frozen=True)
class CarliniWagnerAudio(Attack):
    """Make a CTC model transcribe a clip as a chosen phrase, or wrongly (Carlini and Wagner 2018).

    As in the paper, it descends the CTC loss within a bound on the change's peak, and with no budget that bound
    tightens after each success. It also works in Linf. The paper takes 5,000 steps of Adam; the defaults here were
    chosen on wav2vec2, and it differs in these ways:

    - With `smooth`, Adam's averages are kept for each band and moment of the gradient's spectrogram, and the gradient
      is damped in a transformer's residual branches and attention weights. That suits the long way to a target, and is
      the default with one. Otherwise a step is the sign of the mean exact gradient, which suits a very small budget.
    - `step_size` is the root mean square of the first step, as a share of the bound. Later steps shrink. It is 0.15
      by default, and more where there are too few steps to cross the bound.
    - There is no L2 penalty, and no second stage on a fixed alignment.
    - With no target, it climbs the loss of the clean transcript and of each word that is still right.
    """

    norms = ("Loudness",)
    paper = "Carlini and Wagner 2018"

    steps: int = 300
    step_size: float | None = None
    smooth: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smooth not in (True, False, None):
            raise InputError(f"{self.name}'s smooth must be True, False or None, not {self.smooth!r}.")

    def smooths(self, goal: Goal) -> bool:
        return goal.targeted if self.smooth is None else self.smooth

    def search(self, run: Run) -> Iterator[None]:
        s, smooth = run.state, self.smooths(run.goal)
        size = run.eps * (self.step_size or max(0.15, 4 / self.steps))
        s.point = run.project(getattr(s, "start", run.x))
        s.mean, s.power = torch.zeros_like(run.x), run.x.new_zeros(len(run), 1, 1)
        for step in range(self.steps):
            _, gradient = run.gradient(s.point, margin)
            s.mean = s.mean.lerp(_whitened(run, gradient) if smooth else _level(gradient), 1 - _MEMORY)
            direction = _level(s.mean) if smooth else s.mean.sign()
            # The last third of the steps settles, whatever their number.
            share = (1 + 3 * step / _HALVED_AFTER) ** -0.5 * min(1, _LAST_SHARE + 2 * (1 - step / self.steps))
            s.point = run.project(s.point + direction * (share * size))
            yield
        run.score(s.point)
        yield


def _whitened(run: Run, gradient: Tensor) -> Tensor:
    """The gradient with the same power in every band and moment. As it comes, a few quiet ones have nearly all."""
    window = torch.hann_window(_WINDOW, device=gradient.device)
    spectrum = torch.stft(_level(gradient), _WINDOW, _HOP, window=window, pad_mode="constant", return_complex=True)
    padding = [size // 2 for size in _NEIGHBOURS]
    power = functional.avg_pool2d(spectrum.abs().square()[:, None], _NEIGHBOURS, 1, padding, count_include_pad=False)
    run.state.power = _MEMORY * run.state.power + power[:, 0]
    spectrum = spectrum * (run.state.power + 1e-12).rsqrt()
    return _level(torch.istft(spectrum, _WINDOW, _HOP, window=window, length=gradient.shape[1]))


def _level(x: Tensor) -> Tensor:
    """Each row at a root mean square of 1."""
    return x * spread(x.shape[1] ** 0.5 / length(x).clamp_min(1e-20), x)
