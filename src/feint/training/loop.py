"""Epochs of one method on one module."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.fitting import Step
from feint.core.model import Model
from feint.core.progress import Progress
from feint.core.random import derive
from feint.core.seeding import reseed, seeded
from feint.core.threat import Threat
from feint.io.source import DRAW
from feint.io.wrappers import unwrapped, with_net
from feint.training.augment import augmented
from feint.training.batch import Batch
from feint.training.copies import copied
from feint.training.descent import Descent, Diverged
from feint.training.learner import Learner
from feint.training.method import Method, cross_entropy
from feint.training.recipe import Recipe
from feint.training.team import Team

_STUDIED_ROWS = 8


@dataclass(frozen=True)
class Setup:
    """What a run shares with any teacher that it trains."""

    data: Data
    """The training split."""
    boxes: Tensor | None
    """One for each position in the source."""
    threat: Threat
    recipe: Recipe
    team: Team
    progress: Progress
    resumed: bool = False


class Loop:
    """Trains the module of `model`, which is bound, in place. To its method, this is the `Course`."""

    def __init__(self, model: Model, method: Method, setup: Setup) -> None:
        self.model, self.net, self.method, self.threat = model, unwrapped(model.net), method, setup.threat
        self.descent = Descent(self.net, method, len(setup.data), setup.recipe, setup.team)
        self.epochs, self.steps = self.descent.epochs, self.descent.steps
        self._setup, self._fits = setup, 0
        self._study()
        with seeded(seed=setup.recipe.seed):
            method.start(self)

    def sample(self, count: int) -> Batch:
        seed, samples = self._setup.recipe.seed, len(self._setup.data)
        rows = np.sort(np.random.default_rng([seed, self.descent.done, 1]).permutation(samples)[:count])
        return self._read(rows, derive(rows, seed, "sample", self.descent.done))

    def fit(self, net: nn.Module, method: Method, epochs: int) -> None:
        self._fits += 1
        setup = self._setup
        if not setup.resumed:
            recipe = replace(setup.recipe, epochs=epochs, seed=setup.recipe.seed + self._fits)
            other = Loop(with_net(self.model, net), method, replace(setup, recipe=recipe))
            for _ in range(epochs):
                other.epoch(f"Training helper model {self._fits}")
        net.eval()

    def epoch(self, stage: str) -> float:
        """Run the next epoch, and return its mean loss."""
        descent, setup = self.descent, self._setup
        self._study()  # afresh in every epoch, so that a resumed run makes the same choices
        self.net.train()
        try:
            loss = descent.epoch(self._loss, setup.progress, stage)
            for name, tensor in self.net.state_dict().items():
                if tensor.is_floating_point() and tensor.isnan().any():
                    raise Diverged(f"{name} became nan")
        except Diverged as error:
            step = round(self._last.share * self.epochs * self.steps) - 1
            where = f"step {step % self.steps + 1} of epoch {step // self.steps + 1}"
            raise InputError(f"{error} in {where}: {self._cause()}") from None
        return loss

    def _study(self) -> None:
        data, recipe = self._setup.data, self._setup.recipe
        x = self._on_device(data.read(data.index[:_STUDIED_ROWS]))
        self.learner = Learner(self.model, x, self.threat, mixed=recipe.precision == "mixed")

    def _read(self, rows: np.ndarray, keys: np.ndarray) -> Batch:
        data, boxes = self._setup.data, self._setup.boxes
        assert data.labels is not None
        index = data.index[rows]
        x = self._on_device(data.read(index))
        y = torch.from_numpy(data.labels[rows]).to(x.device)
        return Batch(
            self.learner, x, y, keys, self.threat, index=index, boxes=boxes if boxes is None else boxes[index].to(x)
        )

    def _on_device(self, x: Tensor) -> Tensor:
        return x.to(self.model.device, self.model.dtype)

    def _loss(self, step: Step) -> Tensor:
        recipe, team = self._setup.recipe, self._setup.team
        rows, keys = team.share(step.rows), team.share(step.keys)
        if not team.leads:
            reseed(int(keys[0]))
        draw = DRAW.set(self.descent.done)
        try:
            batch = self._read(rows, keys)
        finally:
            DRAW.reset(draw)
        x = augmented(batch.x, recipe.augment or "none", batch.random("augment"))
        ramp = min(1.0, step.share / recipe.warm_up) if recipe.warm_up else 1.0
        self._last = replace(batch, x=x, share=step.share, ramp=ramp)
        return self.method.loss(self.method.transform(self._last), cross_entropy) * (len(rows) / len(step.rows))

    def _cause(self) -> str:
        """Why the last step failed, and what to do."""
        lower = f"Try a learning rate below {self.descent.rate:g}."
        parameters = dict(self.net.named_parameters())
        largest = max(parameters, key=lambda name: float(parameters[name].detach().abs().nan_to_num(torch.inf).max()))
        if not (size := float(parameters[largest].detach().abs().max())) < 1e4:
            return f"the weights have blown up, to {size:.3g} in {largest}. {lower}"
        if layer := self._first_failing_layer():
            return f"{layer} gives values that are not finite. Guard its divisions, roots and logarithms."
        full = " Or set the precision to full." if self.learner.mixed else ""
        return f"the model's answers are finite, so look at its gradients and at {self.method.name}. {lower}{full}"

    def _first_failing_layer(self) -> str | None:
        net, failing = copied(self.net), list[str]()
        names = {layer: f"the layer {name!r}" if name else "the model" for name, layer in net.named_modules()}

        def check(layer: nn.Module, inputs: object, output: object) -> None:
            if layer in names and isinstance(output, Tensor) and not output.isfinite().all():
                failing.append(f"{names[layer]} ({type(layer).__name__})")

        with seeded(), torch.no_grad(), nn.modules.module.register_module_forward_hook(check):
            self.learner(self._last.x, net)
        return failing[0] if failing else None
