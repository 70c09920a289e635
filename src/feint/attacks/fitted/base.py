"""Attacks that are fitted on some samples, and then applied to others."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from feint import io
from feint.attacks.checks import check_counts, check_weights
from feint.attacks.fitted.files import writable
from feint.attacks.fitted.lesson import Batch, Lesson, Pace
from feint.attacks.fitted.scope import Scope
from feint.attacks.fitted.seen import digests, marks
from feint.core import budgets
from feint.core.attack import Attack
from feint.core.data import Data
from feint.core.errors import InputError, brief
from feint.core.model import Model
from feint.core.precision import widened
from feint.core.process_lock import lock_process_state
from feint.core.progress import Progress, listening
from feint.core.random import Random, derive
from feint.core.run import Run
from feint.core.saved import Saved
from feint.core.seeding import check_seed
from feint.core.threat import Threat
from feint.core.threats import Physical
from feint.io.paths import at_home
from feint.io.values import check_grid, chunks
from feint.twin import Views
from feint.twin.under import views_under

_SEEN = "seen"
_STUDIED_ROWS = 32


@dataclass(frozen=True)
class Learned:
    """What a fit leaves."""

    net: nn.Module
    scope: Scope
    seen: np.ndarray
    """The `marks` of the samples that it was fitted on."""
    file: str | None = None
    """Where it was loaded from."""
    model: Model | None = None
    """What it was fitted with, for a method that must search when it is applied."""


@dataclass(frozen=True, kw_only=True)
class Fitted(Attack):
    """Hyperparameters, and after `fit` or `load` what was learned. `dataclasses.replace` gives an unfitted copy.

    `step_size` is Adam's highest rate. Where it, `epochs` or `batch` is None, it follows the number of samples.
    """

    epochs: int | None = None
    batch: int | None = None
    step_size: float | None = None

    rows: ClassVar[int] = 10_000
    """About how many samples a fit shows, with no `epochs`."""
    most_epochs: ClassVar[int] = 50
    usual_threat: ClassVar[Threat | None] = None
    """For a method that can do without one."""
    caveat: ClassVar[str] = "Each sample got one try, with no search of its own: feint.evaluate may break many more."

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, "epochs", "batch")
        if self.step_size is not None:
            check_weights(self, "step_size")

    @property
    def fitted(self) -> bool:
        return "_learned" in vars(self)

    @property
    def learned(self) -> Learned:
        if not self.fitted:
            raise InputError(f"{self.name} is not fitted yet. Call fit(model, data, ...) first, or load a saved file.")
        return vars(self)["_learned"]

    @property
    def needs_samples(self) -> bool:
        """Whether there is anything to learn, so that some samples must be set aside for it."""
        return True

    @property
    def given(self) -> dict[str, Model]:
        """The user's own networks among its settings."""
        return {}

    @lock_process_state()
    def fit(
        self,
        model: Any,
        data: Any,
        threat: Threat | None = None,
        *,
        target: int | str | None = None,
        seed: int = 0,
        limit: int | None = None,
        device: str | torch.device | None = None,
        progress: bool | Progress = False,
    ) -> Self:
        """Learn to fool `model` on `data` within `threat`, in place. The arguments are those of `feint.attack`."""
        threat = self.check_threat(threat)
        check_seed(seed)
        bound, samples = io.prepare(model, data, limit=limit, seed=seed, device=device)
        head = samples.read(samples.index[:_STUDIED_ROWS])
        budgets.check([threat], head.shape[1:], bound.bounds)
        check_grid(samples, threat, bound.bounds)
        scope = Scope.of(bound, samples, threat, target)
        with bound.borrowed(seed):
            self.check(scope)
            views = views_under(threat, bound, head, None)
        with listening(progress) as listener:
            return self.learn(views, samples, scope, seed, listener)

    def learn(self, views: Views, data: Data, scope: Scope, seed: int, progress: Progress) -> Self:
        """`fit`, on a model and data that are prepared."""
        self.check_model(views)
        with views.model.borrowed(seed):
            net = self._build(scope).to(views.model.device)
            if self.needs_samples:
                self._train(net, scope, Lesson(views, data, scope, seed, progress))
        seen = marks(data, scope.bounds) if self.needs_samples else np.empty(0, np.int64)
        return self._keep(Learned(net, scope, np.unique(seen), model=views.model if self.minimal else None))

    def apply(self, x: Any, *, seed: int = 0) -> Tensor:
        """Every row of `x` perturbed, fooled or not, within the budget and in the layout of `x`.

        It does not call the model. What is random depends on `seed` and the row's own values.
        """
        scope = self.learned.scope
        with torch.inference_mode(False):
            inputs, restore = scope.arrange(x)
            examples = inputs.clone()
            for rows in map(torch.from_numpy, chunks(np.arange(len(inputs)), inputs.shape[1:].numel())):
                part = inputs[rows]
                wide = widened(part)
                random = Random(derive(digests(part, scope.bounds), seed), part.device)
                examples[rows] = scope.settle(part, self.candidates(wide, random))
            return restore(examples)

    def candidates(self, x: Tensor, random: Random) -> Tensor:
        """What the final check takes for each row: an example, or the parameters of a patch."""
        with torch.no_grad():
            return self._craft(self.learned.net.to(x.device), self.learned.scope, x, random)

    def search(self, run: Run) -> Iterator[None]:
        run.score(self.learned.scope.settle(run.x, self.candidates(run.x, run.random)))
        yield

    def check(self, scope: Scope) -> None:
        """Refuse settings that do not suit these samples."""

    def check_threat(self, threat: Any) -> Threat:
        threat = self.usual_threat if threat is None else threat
        if not isinstance(threat, Threat):
            raise InputError(f"A threat looks like feint.Linf(8 / 255), not {threat!r:.60}.")
        if threat.digital.norm not in self.norms or (self.minimal and isinstance(threat, Physical)):
            raise InputError(f"{self.name} works in {', '.join(self.norms)}, and not in {threat.norm}.")
        if threat.eps is None and not self.minimal:
            raise InputError(f"{self.name} needs a budget: give eps, such as 8/255.")
        return threat

    def check_model(self, views: Views) -> None:
        if self.access == "gradients" and views.access != "gradients":
            raise InputError(
                f"{self.name} needs gradients, and the model gives only {views.access}. "
                "Fit it on another model, and then attack this one with it."
            )

    def saved(self) -> Saved:
        learned = self.learned
        tensors = {f"net.{name}": tensor for name, tensor in learned.net.state_dict().items()}
        settings = {"method": asdict(self), "scope": learned.scope.to_json()}
        return Saved(self.name, settings, {**tensors, _SEEN: torch.from_numpy(learned.seen)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which also remembers the samples that were fitted on."""
        with writable(path) as file:
            self.saved().write(file)

    def adopt(self, other: Fitted) -> None:
        """Take over what another of its kind has learned."""
        self._keep(other.learned)

    def export(self, folder: Path) -> None:
        """Write the pictures that a run's folder holds beside the saved file."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote. `Fitted.load` takes any method's."""
        saved = Saved.read(at_home(path))
        kinds = {kind.__name__: kind for kind in _family(cls)}
        if saved.kind not in kinds:
            raise InputError(f"{path} holds a fitted {saved.kind}, which is not one of: {', '.join(kinds)}.")
        try:
            method, scope = kinds[saved.kind](**saved.settings["method"]), Scope.from_json(saved.settings["scope"])
            weights = {name.removeprefix("net."): value for name, value in saved.tensors.items() if name != _SEEN}
            if not all(value.isfinite().all() for value in weights.values()):
                raise ValueError("it holds NaN or infinity")
            if not method.needs_samples:
                raise ValueError("it names a network to run")
            # With no storage, so that the sizes in a header cannot claim more memory than the file holds.
            with torch.inference_mode(False), torch.device("meta"):
                net = method._build(scope)
            with torch.inference_mode(False):
                net.load_state_dict({name: value.clone() for name, value in weights.items()}, assign=True)
            return method._keep(Learned(net, scope, saved.tensors[_SEEN].numpy(), os.fspath(path)))
        except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({brief(error)}). Fit the attack again.") from None

    @property
    def _pace(self) -> Pace:
        return Pace(self.epochs, self.batch, self.step_size, self.rows, self.most_epochs)

    @abstractmethod
    def _build(self, scope: Scope) -> nn.Module:
        """The parameters to fit, from the global generator."""

    @abstractmethod
    def _craft(self, net: Any, scope: Scope, x: Tensor, random: Random) -> Tensor:
        """The candidates, with a gradient to `net`."""

    def _loss(self, net: Any, scope: Scope, lesson: Lesson, batch: Batch) -> Tensor:
        return lesson.push(scope.render(batch.x, self._craft(net, scope, batch.x, batch.random)), batch)

    def _train(self, net: Any, scope: Scope, lesson: Lesson) -> None:
        lesson.run(net.parameters(), self._pace, lambda batch: self._loss(net, scope, lesson, batch))

    def _keep(self, learned: Learned) -> Self:
        learned.net.requires_grad_(False)
        vars(self)["_learned"] = learned
        return self


def _family(kind: type[Any]) -> Iterator[type[Any]]:
    """`kind` and all that derive from it, but for the abstract ones."""
    if not kind.__abstractmethods__:
        yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
