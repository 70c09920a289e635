"""feint's own entries at play. This runs in an entry's process, never in the referee's."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint import api, attacks, io
from feint.attacks.methods import configured
from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.norms import THREATS, Linf
from feint.core.oracle import Oracle
from feint.core.threat import Threat
from feint.defenses import binding
from feint.io.png import LEVELS
from feint.io.readers.images import eight_bit, open_image
from feint.tournament.albums import encode
from feint.tournament.entries import Attacker, Defender, located
from feint.tournament.labels import NO_CLASS, TARGETS, read_labels, stem, write_labels

NO_ANSWER = -2
_WITH_BACKGROUND = 1001
"""The classes of the competition's own models, whose columns are the labels counted from 1."""
_BATCH_ENTRIES = 1 << 21


def perform(player: Attacker | Defender, arguments: Sequence[str], line: Connection | None = None) -> None:
    """Do what a 2017 entry point does with these arguments."""
    with refusals():
        files = sorted(Path(arguments[0]).glob("*.png"))
        if not files:
            raise InputError(f"There are no PNG files in {arguments[0]}.")
        names, pixels = [file.name for file in files], _read(files)
        if isinstance(player, Defender):
            with classifying(player, pixels) as classify:
                answers = zip(names, classify(pixels).tolist(), strict=True)
            write_labels(Path(arguments[1]), {name: answer for name, answer in answers if answer != NO_ANSWER})
            return
        targets = None
        if player.targeted:
            listed = read_labels((Path(arguments[0]) / TARGETS).read_bytes())
            targets = np.array([listed[stem(name)] for name in names])
        for name, example in zip(names, craft(player, pixels, None, targets, float(arguments[2])), strict=True):
            (Path(arguments[1]) / name).write_bytes(encode(example))


@contextmanager
def refusals() -> Iterator[None]:
    """A refusal ends the entry with its message in the log, and no traceback."""
    try:
        yield
    except InputError as error:
        sys.exit(f"feint: {error}")


def method_of(player: Attacker, home: Path = Path()) -> Attack:
    if player.settings and (player.file or not isinstance(player.method, str)):
        raise InputError("Settings go with a method's name. Leave them out for an object or a file.")
    if player.file:
        return attacks.load(located(player.file, home))
    method = configured(player.method, player.settings) if isinstance(player.method, str) else player.method
    if not isinstance(method, Attack):
        raise InputError(f"A method is a name, or looks like feint.attacks.PGD(steps=40), not {method!r:.60}.")
    return method


def check(player: Attacker, home: Path, may_query: bool) -> None:
    """Refuse an attack that could not play. Unlike the rest of this module, it loads no model."""
    method = method_of(player, home)
    if isinstance(method, attacks.Fitted):
        if not method.fitted or method.minimal or player.targeted:
            raise InputError(
                "A fitted method plays untargeted, once `feint attack --out` has fitted it. Give its file."
            )
    elif not (player.surrogates or (may_query and method.access == "labels")):
        seen = "only the labels of" if may_query else "nothing of"
        raise InputError(f"{method.name} needs surrogates to make its examples on: an attack sees {seen} a defense.")
    else:
        threat_for(method, 1)


def threat_for(method: Attack, eps: float) -> Threat:
    """The budget, where the method can keep to it. Otherwise its own norm, and the referee clips."""
    if "Linf" in method.norms:
        return Linf(eps, levels=LEVELS)
    if not method.minimal or method.norms[0].lower() not in THREATS:
        raise InputError(f"{method.name} works in {', '.join(method.norms)}. Choose a method that works in Linf.")
    return THREATS[method.norms[0].lower()](levels=LEVELS)


def craft(
    player: Attacker, pixels: np.ndarray, labels: np.ndarray | None, targets: np.ndarray | None, eps: float
) -> np.ndarray:
    """An example for each image, made on the surrogates. With no `labels`, the first one's answers stand in."""
    method = method_of(player)
    if isinstance(method, attacks.Fitted):
        low, high = method.learned.scope.bounds
        return as_pixels((method.apply(as_inputs(pixels) * (high - low) + low, seed=player.seed) - low) / (high - low))
    models = [_surrogate(model) for model in player.surrogates]
    first, shaped = _bound(models[0], (), pixels)
    (low, high), shift = first.bounds, first.classes == _WITH_BACKGROUND
    result = api.attack(
        models[0],
        shaped(pixels) if labels is None else (shaped(pixels), labels + shift),
        threat_for(method, eps * (high - low) / (LEVELS - 1)),
        method,
        surrogates=models,
        target=None if targets is None else targets + shift,
        seed=player.seed,
    )
    print(result)
    return _channels(as_pixels((result.adversarial - low) / (high - low)), pixels.shape[3])


@contextmanager
def classifying(player: Defender, sample: np.ndarray) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """A function from images like `sample` to their classes."""
    model, shaped = _bound(_bare(player), player.defenses, sample)
    oracle, (low, high) = Oracle.exact(model), model.bounds
    rows = max(1, _BATCH_ENTRIES // sample[0].size)

    def classes(pixels: np.ndarray) -> np.ndarray:
        x = shaped(pixels).float().mul_(high - low).div_(LEVELS - 1).add_(low)
        if model.output == "labels":  # its scores would cover only the classes that it showed when it was bound
            with torch.no_grad():
                return model.raw(x.to(model.device)).reshape(-1).long().clamp_min(NO_CLASS).cpu().numpy()
        scores = oracle.scores(x.to(model.device)).cpu()
        answers = scores.argmax(1) - int(model.classes == _WITH_BACKGROUND)
        if model.reject is not None:
            answers[scores.argmax(1) == model.reject] = NO_CLASS
        return answers.where(scores.amax(1).isfinite(), NO_ANSWER).numpy()

    with model.borrowed(player.seed):
        yield lambda pixels: np.concatenate([classes(pixels[at : at + rows]) for at in range(0, len(pixels), rows)])


def as_inputs(pixels: np.ndarray) -> Tensor:
    return torch.tensor(pixels).movedim(-1, 1).contiguous() / (LEVELS - 1)


def as_pixels(x: Tensor) -> np.ndarray:
    return x.nan_to_num().mul_(LEVELS - 1).round_().clamp_(0, LEVELS - 1).byte().movedim(1, -1).cpu().numpy()


def _read(files: list[Path]) -> np.ndarray:
    images = [eight_bit(open_image(file), file.name) for file in files]
    mode = "L" if all(image.mode == "L" for image in images) else "RGB"
    return np.stack([np.atleast_3d(np.asarray(image.convert(mode))) for image in images])


def _bare(player: Defender) -> Model:
    return io.load_model(player.model, weights=player.weights, bounds=player.bounds, mean=player.mean, std=player.std)


def _surrogate(player: Defender) -> Model:
    model = _bare(player)
    if player.defenses:
        return Model(binding.defend(model, *player.defenses), bounds=model.bounds)
    # Without its card, a hub's model keeps its own resize and crop as a surrogate, as it does as a defense.
    return Model(
        model.net, bounds=model.bounds, mean=model.mean, std=model.std, reject=model.reject, output_key=model.output_key
    )


def _bound(model: Model, defenses: Sequence[Any], sample: np.ndarray) -> tuple[Model, Callable[[np.ndarray], Tensor]]:
    """The model made ready, and what turns images into its 8-bit inputs: it may want grey for colour, or colour."""
    errors = []
    for channels in (sample.shape[3], 4 - sample.shape[3]):

        def shaped(pixels: np.ndarray, channels: int = channels) -> Tensor:
            return torch.tensor(_channels(pixels, channels)).movedim(-1, 1).contiguous()

        try:
            return binding.prepare(model, defenses, shaped(sample[:2]), None, 0, None)[0], shaped
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _channels(pixels: np.ndarray, count: int) -> np.ndarray:
    if pixels.shape[3] == count:
        return pixels
    return pixels.repeat(3, 3) if count == 3 else pixels.mean(3, keepdims=True).round().astype(np.uint8)
