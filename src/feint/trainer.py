"""`feint.train`: one loop over the training methods, which ends by evaluating what it made."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import feint
from feint import io
from feint.api import evaluate
from feint.core.budgets import refuse_grey_levels
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.norms import Linf
from feint.core.outputs import OutputKey
from feint.core.process_lock import lock_process_state
from feint.core.progress import Progress, listening
from feint.core.result import Result
from feint.core.text import printable
from feint.core.threat import Bounds, Threat
from feint.evaluation.request import Location, Numbers
from feint.io.card import Size, with_class_names
from feint.io.models.trained import describe
from feint.io.paths import at_home, spec_of
from feint.io.wrappers import unwrapped, with_net
from feint.training.box_table import read_boxes
from feint.training.copies import copied
from feint.training.folder import SUMMARY, Folder
from feint.training.history import Epoch, History
from feint.training.loop import Loop, Setup
from feint.training.material import Material, bare, described, part, size_of, split
from feint.training.method import Budgeted, Method
from feint.training.recipe import Recipe
from feint.training.registry import by_name, partnered
from feint.training.run import run
from feint.training.team import Team

_MOST_TESTED, _COMPARED = 1000, 8
_MOST_ENTRIES = 1 << 22
_ON_VALIDATION = (
    "The figures are from the validation split. It chose the epoch, and a pretrained model may have seen it, "
    "so they lean high. Evaluate on test data before you quote them."
)
_UNATTACKED = "The budget is zero, so the figures say nothing of robustness. Evaluate the model with a budget."
_CONSTANT = (
    "The model gives one answer for every sample, so it has learnt nothing. "
    "Try more epochs, a smaller budget or a lower learning rate."
)


@dataclass(frozen=True)
class Trained:
    net: nn.Module
    """The module with the best epoch's weights, in evaluation mode."""
    model: Model
    """That module with its bounds, mean and std."""
    history: list[Epoch]
    best_epoch: int
    result: Result | None
    """The closing evaluation. Under torchrun, only the first process has it."""
    notes: list[str]
    settings: dict[str, Any]

    def __repr__(self) -> str:
        kept = f"{self.settings['method']}: kept epoch {self.best_epoch} of {len(self.history)}"
        return "\n".join([kept, *([] if self.result is None else [str(self.result)]), *self.notes])

    def to_dict(self) -> dict[str, Any]:
        """The closing evaluation's figures, and the run's, as JSON values."""
        figures = {} if self.result is None else self.result.to_dict()
        figures |= {"notes": self.notes + figures.get("notes", []), "training": self.settings}
        return figures | {"best_epoch": self.best_epoch, "history": list(map(asdict, self.history))}


@lock_process_state()
def train(
    model: Any,
    data: Any,
    threat: Threat | None = None,
    method: Method | str | Sequence[str] = "pgd",
    *,
    epochs: int | None = None,
    out: Location | None = None,
    test: Any = None,
    batch: int | None = None,
    rate: float | None = None,
    decay: float | None = None,
    warm_up: float | None = None,
    augment: str | None = None,
    validation: int | None = None,
    precision: str = "mixed",
    boxes: Any = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    limit: int | None = None,
    weights: Location | None = None,
    weights_key: str | None = None,
    output_key: OutputKey | None = None,
    resize: int | Size | None = None,
    crop: int | Size | None = None,
    bounds: Bounds | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    progress: bool | Progress = False,
) -> Trained:
    """Train a fresh or a pretrained model, keep its best epoch, and evaluate that.

    A module that is given ends with the best weights, unless the method changes its architecture. Arguments that
    are not listed here are those of `evaluate`; docs/training.md gives the defaults.

    Args:
        threat: What to train against, and to choose the best epoch by.
        method: A name such as `pgd+awp`, or an object such as `feint.training.TRADES(beta=3)`.
        out: A folder for the model and its checkpoint. The same call resumes it if it was cut short.
        test: Data for the closing evaluation, in place of the validation split. It decides nothing.
        batch: The samples in a step, over all processes.
        rate: AdamW's highest learning rate.
        decay: AdamW's weight decay.
        warm_up: The share of the run over which the budget grows from zero.
        augment: `none`, `shift`, or `flip` to mirror images too.
        validation: How many samples to hold out of `data`.
        precision: `mixed` or `full`, for the passes that update the weights.
        boxes: For methods that need them: left, top, right and bottom for each sample, as an array or a file.
    """
    recipe = Recipe(epochs, batch, rate, decay, warm_up, augment, validation, precision, seed)
    method, threat = _method_and_threat(method, threat)
    model = io.qualify_model_name(model, data, threat.norm)
    team, named = Team(device), spec_of(model) is not None
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        listener = stack.enter_context(listening(team.leads and progress))
        log = _say if team.leads and progress is True else lambda line: None
        loaded = io.load_model(
            model,
            weights=weights,
            weights_key=weights_key,
            output_key=output_key,
            resize=resize,
            crop=crop,
            bounds=bounds,
            mean=mean,
            std=std,
            device=team.device,
            seed=seed,
        )
        bound, samples = io.prepare(loaded, data, limit=limit, seed=seed, device=team.device, train=True)
        shape = _checked_shape(samples, threat, bound.bounds)
        tested = min(_MOST_TESTED, max(100, _MOST_ENTRIES // shape.numel()))
        if test is not None:
            alike = with_class_names(loaded, samples.class_names)
            _check_test(io.prepare(alike, test, limit=tested, seed=seed, device=team.device)[1], samples)
        table = read_boxes(boxes, samples, shape, method, limit is not None)
        made = Material.build(loaded, bound, samples, method, team, seed)
        net = unwrapped(made.model.net)
        recipe = recipe if table is None else replace(recipe, augment="none")
        defaults = {name: value for member in method.members for name, value in member.defaults.items()}
        recipe = recipe.filled(len(samples), tuple(shape), size_of(bound, samples.read(samples.index[:1])), defaults)
        fitted, held = split(samples, recipe.validation or 0, seed)
        setup, folder, notes = Setup(fitted, table, threat, recipe, team, listener), None, list[str]()
        settings = {"method": method.name, "threat": str(threat), **asdict(recipe), **described(method, table)}

        if out is not None:
            folder = Folder(at_home(out).absolute())
            files, notes = describe(
                made.model, made.inputs, None if made.rebuilt else spec_of(model), samples.class_names
            )
            manifest: dict[str, Any] = {
                "feint": feint.__version__,
                "model": spec_of(model),
                "data": spec_of(data),
                "settings": settings,
            }
            manifest["fingerprints"] = {"model": io.fingerprint_model(made.bound), "data": io.fingerprint_data(samples)}
            team.lead(lambda: stack.enter_context(folder.claimed()))
            setup = replace(setup, resumed=team.lead(lambda: folder.begin(manifest, files)))
            for note in notes:
                log(note)

        defends = any(isinstance(member, Budgeted) for member in method.members)
        history = History(0 if defends or not threat.eps else 1 / bound.classes)
        validate = partial(_validate, made.bound, part(held, team.share(np.arange(len(held)))), threat, seed)
        best = run(Loop(made.bound, method, setup), setup, history, validate, folder, log)
        net.eval().load_state_dict(best)
        result, in_place = None, not named and weights is None and not made.rebuilt
        if in_place and bound.dtype != made.bound.dtype:
            # The figures must be those of the user's module, which rounds the weights to half precision.
            (net := copied(bare(loaded)).eval()).load_state_dict(best)
            made = replace(made, model=with_net(loaded, net), bound=with_net(bound, net))
        if team.leads:
            listener("Evaluating", 1.0)
            alike = with_class_names(made.model, samples.class_names)
            alike.is_preprocessing_known = True
            subject, unseen = (made.bound, held) if test is None else (alike, test)
            result = evaluate(subject, unseen, threat, seed=seed, limit=tested, keep_examples=False)
            constant = len(set(result.rows.prediction)) == 1 < len(set(result.rows.label))
            cautions = (
                _UNATTACKED * (not threat.eps),
                _CONSTANT * constant,
                history.collapse,
                _ON_VALIDATION * (test is None),
            )
            notes = [*filter(None, cautions), *notes]
        if in_place:
            (net := bare(loaded).eval()).load_state_dict(best)
        assert history.best is not None
        trained = Trained(net, with_net(made.model, net), history.epochs, history.best.epoch, result, notes, settings)
        if folder is not None and team.leads:
            folder.write(SUMMARY, trained.to_dict())
    return trained


def _method_and_threat(method: Method | str | Sequence[str], threat: Threat | None) -> tuple[Method, Threat]:
    if isinstance(method, str) or (isinstance(method, Sequence) and all(isinstance(name, str) for name in method)):
        method = by_name(method)
    if not isinstance(method, Method):
        raise InputError(f"A method is a name such as 'pgd+awp', or feint.training.PGD(), not {method!r:.60}.")
    method = partnered(method)
    threat = method.own_threat if threat is None else threat
    if threat is None and any(isinstance(member, Budgeted) for member in method.members):
        raise InputError(f"{method.name} needs a budget. Give --eps, or a threat such as feint.Linf(8 / 255).")
    if threat is not None and not (isinstance(threat, Threat) and threat.eps is not None):
        raise InputError(f"Training takes one threat with a budget, such as feint.Linf(8 / 255), not {threat!r:.60}.")
    return method, threat or Linf(0)


def _checked_shape(samples: Data, threat: Threat, bounds: Bounds) -> torch.Size:
    if samples.labels is None:
        raise InputError("Training needs labels, and the data has none. Give (x, y), or a folder for each class.")
    shape = samples.read(samples.index[:1]).shape[1:]
    for member in threat.members:
        refuse_grey_levels(member, shape.numel(), bounds)
    return shape


def _check_test(test: Data, samples: Data) -> None:
    """A source with one split gives the same samples for both uses."""
    shared = np.intersect1d(test.index, samples.index)[:_COMPARED]
    if len(shared) and test.read(shared).equal(samples.read(shared)):
        raise InputError(
            "The test data is the training data, which would flatter the model. Give other samples, or leave it out."
        )


def _validate(model: Model, held: Data, threat: Threat, seed: int, net: nn.Module) -> np.ndarray:
    """By `evaluate`, because an attack like the one in training is flattered by the masking that training causes."""
    if len(held) == 0:
        return np.zeros(4)
    result = evaluate(with_net(model, net), held, threat, effort="quick", seed=seed, keep_examples=False)
    return len(held) * np.array([result.clean_accuracy, result.robust_accuracy, result.certified_accuracy or 0, 1])


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
