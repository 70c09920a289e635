"""Networks that learn to undo attacks. They are differentiable, so they are attacked end to end."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.fitting import Step
from feint.core.nets import UNet
from feint.defenses.fitted.base import Fitted
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.settings import whole
from feint.twin.tape import Forward

_SAMPLES, _RATE = 30_000, 5e-3
_CLEAN = 4  # one row in so many is left as it is


class Denoiser(nn.Module):
    """A U-Net that estimates the change to undo, or with no `skips` rebuilds the input through a narrow middle."""

    def __init__(self, shape: list[int], width: int, *, skips: bool, depth: int = 2) -> None:
        super().__init__()
        self.unet = UNet(shape, width=width, depth=depth, skips=skips)

    def forward(self, x: Tensor) -> Tensor:
        # Unlike a clamp, this is an activation to the twin, which can look past its corners.
        return functional.hardtanh(self.unbounded(x), 0, 1)

    def unbounded(self, x: Tensor) -> Tensor:
        return self.unet(x).float() + (x if self.unet.skips else 0.5)


class Autoencoder(Fitted):
    """A denoising autoencoder that maps adversarial and clean inputs to the clean ones (Gu and Rigazio 2015).

    It lowers the squared error in pixels, as the paper's does. Unlike that, it is convolutional, with `width`
    channels in its first layer, and learns from fresh PGD examples of varied strength and not from L-BFGS's.
    """

    paper = "Gu and Rigazio 2015"
    any_model = True

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.width = whole(self, "width", width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.denoiser(x)

    def _build(self) -> None:
        self.denoiser = Denoiser(self.facts["shape"], self.width, skips=False)

    def _learn(self, lesson: Lesson, held_out: Lesson | None) -> None:
        def loss(x: Tensor, y: Tensor, step: Step) -> Tensor:
            return functional.mse_loss(self.denoiser.unbounded(_mostly_attacked(lesson, x, y, step, nn.Identity())), x)

        self._build()
        lesson.train(self.to(lesson.model.device).parameters(), loss, samples=_SAMPLES, rate=_RATE, stage="Fitting")


class GuidedDenoiser(Fitted):
    """The high-level representation guided denoiser (Liao et al. 2018).

    A U-Net estimates the perturbation. It learns to lower the L1 distance between what the classifier makes of
    the denoised input and of the clean one: in the logits (the paper's LGD), or in the output of `layer` (FGD).
    The U-Net is far smaller than the paper's, and learns from fresh PGD examples of varied strength.

    With several `stages`, each further U-Net goes in front, and learns from attacks on all that is behind it,
    in turn with attacks on the classifier alone.
    """

    paper = "Liao et al. 2018"

    def __init__(self, stages: int = 1, width: int = 16, layer: str | None = None) -> None:
        super().__init__()
        self.stages, self.width = whole(self, "stages", stages, 1), whole(self, "width", width, 1)
        self.layer = None if layer is None else str(layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.denoisers(x)

    def _build(self) -> None:
        shape = self.facts["shape"]
        self.denoisers = nn.Sequential(*(Denoiser(shape, self.width, skips=True) for _ in range(self.stages)))

    def _learn(self, lesson: Lesson, held_out: Lesson | None) -> None:
        self._build()
        self.to(lesson.model.device).requires_grad_(False)
        for done, at in enumerate(reversed(range(self.stages))):
            denoiser, part = self.denoisers[at], lesson.during(done / self.stages, (done + 1) / self.stages)
            loss = partial(self._loss, lesson, self.denoisers[at:])
            part.train(
                denoiser.requires_grad_().parameters(), loss, samples=_SAMPLES, rate=_RATE, stage=f"Stage {done + 1}"
            )
            denoiser.requires_grad_(False)

    def _loss(self, lesson: Lesson, denoisers: nn.Sequential, x: Tensor, y: Tensor, step: Step) -> Tensor:
        def represented(x: Tensor) -> Tensor:
            with lesson.classifier.watching([] if self.layer is None else [self.layer]) as outputs:
                scores = lesson.classifier(x)
            return outputs[0] if outputs else scores

        with torch.no_grad():
            wanted = represented(x)
        behind = denoisers[1:] if int(step.keys[0]) % 2 else nn.Identity()
        return functional.l1_loss(represented(denoisers(_mostly_attacked(lesson, x, y, step, behind))), wanted)


def _mostly_attacked(lesson: Lesson, x: Tensor, y: Tensor, step: Step, behind: Forward) -> Tensor:
    clean = len(x) // _CLEAN
    found = lesson.varied_attack(x[clean:], y[clean:], step.keys[clean:], through=lambda x, model: model(behind(x)))
    return torch.cat([x[:clean], found])
