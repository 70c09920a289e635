"""Networks that read a classifier's activations."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.fitting import Step
from feint.core.goal import Goal
from feint.core.losses import cross_entropy
from feint.core.nets import Encoder
from feint.core.rows import unit
from feint.defenses.base import Seen
from feint.defenses.detectors.base import Calibrated
from feint.defenses.fitted.layers import pooled
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.settings import whole
from feint.defenses.stack import Classifier
from feint.twin.sealed import sealed
from feint.twin.tape import Forward

_SAMPLES, _RATE, _MEASURED = 20_000, 2e-3, 64
_STATIC = 0.2
"""The share of the fit before the attacker takes notice of the detector, which has nothing to evade until then."""
_FEATURES = 64


class ActivationDetector(Calibrated):
    """A small network on the output of one layer, trained against an adaptive attack (Metzen et al. 2017).

    `layer` is by default a hidden one, a third of the way in. As in the paper's dynamic training, each batch is half
    clean and half fresh examples against the classifier and the detector as it stands. Here the attack raises their
    joint cross-entropy, and ignores the detector in one batch of three. The score is the network's logit.
    """

    paper = "Metzen et al. 2017"

    def __init__(self, false_positive_rate: float = 0.05, layer: str | None = None, width: int = 16) -> None:
        super().__init__(false_positive_rate)
        self.layer, self.width = None if layer is None else str(layer), whole(self, "width", width, 1)

    def score(self, seen: Seen) -> Tensor:
        return self.detector(self._activation(seen.activations, seen.passed))[:, 0].float()

    def _choose(self, hidden: list[str]) -> list[str]:
        return hidden[(len(hidden) - 1) // 3 :][:1] if self.layer is None else [self.layer]

    def _activation(self, activations: list[Tensor], x: Tensor) -> Tensor:
        """The layer's output. Where the classifier shows no layers, the input stands in."""
        return (activations[0] if activations else x).float()

    def _build(self) -> None:
        self.detector = Encoder(self.facts["activation"], 1, bounds=tuple(self.facts["range"]), width=self.width)

    def _study(self, lesson: Lesson) -> None:
        sample, _ = self._measure(lesson, lambda seen: self._activation(seen.activations, seen.passed))
        mean, spread = float(sample.mean()), float(sample.std()) or 1
        self.facts |= {"activation": list(sample.shape[1:]), "range": [mean - spread, mean + spread]}

    def _train(self, lesson: Lesson) -> None:
        self._study(lesson[:_MEASURED].during(0, 0))
        self._build()
        parameters = self.to(lesson.model.device).parameters()
        lesson.train(parameters, partial(self._loss, lesson), samples=_SAMPLES, rate=_RATE, stage="Fitting")

    def _loss(self, lesson: Lesson, x: Tensor, y: Tensor, step: Step) -> Tensor:
        def joint(x: Tensor, classifier: Forward) -> Tensor:
            with lesson.classifier.watching(self.layers) as activations:
                scores = classifier(x)
            return torch.cat([scores, scores.amax(1, True) + self.detector(self._activation(activations, x))], 1)

        half, adaptive = len(x) // 2, step.share > _STATIC and int(step.keys[0]) % 3 > 0
        found = lesson.varied_attack(x[half:], y[half:], step.keys[half:], through=joint if adaptive else None)
        with torch.no_grad():
            seen = lesson.classifier.see(torch.cat([x[:half], found]), self)
        return self._error(seen, y, (torch.arange(len(x), device=x.device) >= half).float())

    def _error(self, seen: Seen, y: Tensor, attacked: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(self.score(seen), attacked)


class LabelRestorer(ActivationDetector):
    """`ActivationDetector`, with a second network that restores the label from activations, gradients and outputs.

    It was proposed in the notes of a team in the NIPS 2018 Adversarial Vision Challenge, with no architecture. Here
    the second network reads the same layer, the input gradient of the classifier's confidence, and the logits. Its
    scores replace the classifier's, so they hold the restored label even where the input is rejected.
    """

    paper = "the notes of a NIPS 2018 challenge team"

    def answer(self, seen: Seen) -> Tensor:
        activation = pooled(self._activation(seen.activations, seen.passed))
        mean, spread = (sum(self.facts["range"]) / 2, (self.facts["range"][1] - self.facts["range"][0]) / 2)
        gradient = sealed(seen.passed, partial(_gradient, seen.model)).float()
        logits = (seen.scores - seen.scores.mean(1, keepdim=True)).float() / self.facts["logits"]
        evidence = [(activation - mean) / spread, self.gradient_reader(gradient).float(), logits]
        return logits + self.restorer(torch.cat(evidence, 1)).float()

    def _build(self) -> None:
        super()._build()
        classes = self.facts["classes"]
        read = pooled(torch.empty(1, *self.facts["activation"])).shape[1] + _FEATURES + classes
        self.gradient_reader = Encoder(self.facts["shape"], _FEATURES, bounds=(-1, 1), width=max(self.width // 2, 1))
        self.restorer = nn.Sequential(nn.Linear(read, 8 * self.width), nn.ReLU(), nn.Linear(8 * self.width, classes))

    def _study(self, lesson: Lesson) -> None:
        super()._study(lesson)
        self.facts["logits"] = float(self._measure(lesson, lambda seen: seen.scores.std(1))[0].mean()) or 1

    def _error(self, seen: Seen, y: Tensor, attacked: Tensor) -> Tensor:
        return super()._error(seen, y, attacked) + functional.cross_entropy(self.answer(seen), y)


def _gradient(model: Classifier, x: Tensor) -> Tensor:
    """The direction in which the log-odds of the classifier's own answer rise, with entries of size 1.

    It is itself differentiable, so that an attack can go end to end.
    """
    attacked = x.requires_grad and torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        x = x if attacked else x.detach().clone().requires_grad_()
        scores = model(x)
        (gradient,) = torch.autograd.grad(
            -cross_entropy(scores, Goal(scores.argmax(1))).sum(), x, create_graph=attacked
        )
    return unit(gradient.nan_to_num(0, 0, 0)) * math.sqrt(x.shape[1:].numel())
