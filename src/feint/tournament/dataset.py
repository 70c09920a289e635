"""The images of a tournament, with their classes and targets. There is no model to consult about them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.random import derive
from feint.io.labels import Labels
from feint.io.layout import looks_channels_last
from feint.io.paths import at_home
from feint.io.png import LEVELS, is_image
from feint.io.prepare import choose
from feint.io.readers import open_data
from feint.io.readers.images import open_image
from feint.io.readers.table import read_table
from feint.io.source import Source
from feint.io.values import as_inputs, check_values, chunks
from feint.tournament.albums import Named, write_album
from feint.tournament.labels import TARGETS

_UNIT = (0.0, 1.0)
_IMAGENET = 1000
_SAFE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_SURVEYED = 64


@dataclass(frozen=True)
class Dataset:
    album: Path
    digest: str
    """Of the album."""
    labels: dict[str, int]
    """Each image's class, counted from 0, by the name that attacks see, in the order of the album."""
    targets: dict[str, int]
    classes: int
    notes: list[str]

    def __len__(self) -> int:
        return len(self.labels)


def read_dataset(data: Any, limit: int | None, seed: int, targeted: bool, album: Path) -> Dataset:
    """Read `data` as `evaluate` would, and write its images to `album`."""
    source = next(iter(open_data(data, None)))
    index = choose(source.count, source.origin, limit, seed)
    if not source.decoded:
        check_values(source, index, _UNIT)
    labels, classes, notes = _labels(source, index)
    targets = _given_targets(data, source) if targeted else None
    if targets is not None:
        targets = targets[index]
    else:
        # Keyed by position, so that a limit does not change an image's target.
        targets = (labels + 1 + (derive(index, seed, "targets") % max(classes - 1, 1)).astype(np.int64)) % classes
        notes += [f"The data names no targets, so each was drawn from the other {classes - 1} classes."] * targeted
    names = _names(source, index)
    digest = write_album(album, _images(source, index, names, notes))
    by_name = (dict(zip(names, column.tolist(), strict=True)) for column in (labels, targets))
    return Dataset(album, digest, next(by_name), next(by_name), classes, [*filter(None, source.notes), *notes])


def _labels(source: Source, index: np.ndarray) -> tuple[np.ndarray, int, list[str]]:
    everything = np.arange(source.count)
    if (labels := Labels.read(source, everything)) is None:
        raise InputError(f"There are no labels in {source.origin}, and a tournament is scored on them. Add them.")
    model, names = Model(nn.Identity()), source.classes or ()
    wordnet = bool(names) and all(re.match(r"n\d{8}", name) for name in names)
    model.output, model.classes = "labels", _IMAGENET if wordnet else len(names)
    labels = labels.for_model(model, source, everything)
    if labels.numbers.min() < 0:
        raise InputError(f"A TrueLabel in {source.origin} is 0. That column counts from 1: add 1 to each label.")
    notes = [] if source.numbering == "nips" else list(labels.notes)
    return labels.numbers[index], max(model.classes, int(labels.numbers.max()) + 1, 2), notes


def _given_targets(data: Any, source: Source) -> np.ndarray | None:
    """A target for each image in the source, from its NIPS 2017 table or from `target_class.csv`."""
    folder, names = Path(source.origin), list(source.names or ())
    if not names or not folder.is_dir():
        return None
    named = at_home(data)
    tables = [named] if named.is_file() else sorted(folder.glob("[!.]*.[cCtT][sS][vV]"))
    for path in [*(tables if source.numbering == "nips" else ()), *folder.glob(TARGETS)]:
        if (table := read_table(path, _all_images(folder, names), ("targetclass",))) is None:
            continue
        targets = dict(zip(table.images, table.labels.tolist(), strict=True))
        for name in names:
            if not isinstance(targets.get(name), int) or targets[name] < 1:
                raise InputError(f"{path} has no target for {name}. Give each image a class number from 1 up.")
        return np.array([targets[name] - 1 for name in names])
    return None


def _all_images(folder: Path, names: list[str]) -> list[str]:
    """With those beside them that have no label, since a table of targets may list them too."""
    beside = {path for parent in {(folder / name).parent for name in names} for path in parent.glob("*.png")}
    return sorted({*names, *(path.relative_to(folder).as_posix() for path in beside)})


def _names(source: Source, index: np.ndarray) -> list[str]:
    """The images' own names, unless a shell script would trip over one, or they come from class folders."""
    files = [PurePath(source.names[position]) for position in index] if source.names else []
    stems = [file.stem for file in files]
    distinct = len({stem.lower() for stem in stems}) == len(index)
    if not distinct or len({file.parent for file in files}) > 1 or not all(map(_SAFE_NAME.fullmatch, stems)):
        stems = [f"{position:0{len(str(source.count))}}" for position in index]
    return [f"{stem}.png" for stem in stems]


def _images(source: Source, index: np.ndarray, names: list[str], notes: list[str]) -> Iterator[Named]:
    first = _channels_first(source, source.read(index[:1]))[0]
    grey, rounded, left = source.decoded and _is_grey(source, index), False, iter(names)
    for positions in chunks(index, first.numel()):
        x = _channels_first(source, source.read(positions).cpu())
        if x.is_floating_point() or x.element_size() > 1:
            x = as_inputs(x, _UNIT).float() * (LEVELS - 1)
            rounded |= bool((x - x.round()).abs().max() > 1e-3)
            x = x.round()
        for pixels in x.byte().movedim(1, -1).numpy():
            yield next(left), pixels[..., :1] if grey else pixels
    notes += ["The images were rounded to 8 bits."] * rounded


def _channels_first(source: Source, x: Tensor) -> Tensor:
    x = x[:, None] if x.ndim == 3 else x.movedim(-1, 1) if looks_channels_last(x.shape[1:]) else x
    if not is_image(x[0]):
        shape = tuple(x.shape[1:])
        raise InputError(f"A tournament takes grey or colour images, and {source.origin} holds shape {shape}.")
    return x


def _is_grey(source: Source, index: np.ndarray) -> bool:
    """Whether images that were decoded in colour were grey. An attack on those must not get three channels."""
    if source.names and (folder := Path(source.origin)).is_dir():
        return all(open_image(folder / source.names[position]).getbands()[0] in "1LIF" for position in index)
    batches = (source.read(positions) for positions in np.array_split(index, -(-len(index) // _SURVEYED)))
    return all(x.dtype.itemsize == 1 and x.shape[1] == 3 and bool((x == x[:, :1]).all()) for x in batches)
