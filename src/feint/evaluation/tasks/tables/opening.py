"""From an order to a task on a table, with every refusal before the long work."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from feint.attacks import Fitted
from feint.attacks.methods import METHODS
from feint.attacks.tables import FeatureSearch, RegionApprox, RegionExact
from feint.attacks.tables.limits import UNBOUNDED, as_features, space_of
from feint.attacks.tables.methods import TableAttack
from feint.attacks.tables.question import Regions
from feint.attacks.tables.regions import regions_of
from feint.attacks.tables.space import Space
from feint.attacks.transfer import TransferAttack
from feint.core import budgets
from feint.core.attack import Attack
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.frames import dtype_to_record
from feint.core.model import Cost, Model
from feint.core.norms import THREATS
from feint.core.settings import Subject
from feint.core.threats.features import Features
from feint.evaluation.tasks.base import Order
from feint.evaluation.tasks.tables.task import ExactTask, TableTask
from feint.io import targets
from feint.io.card import card_of
from feint.io.prepare import choose
from feint.io.source import unread
from feint.io.tables.dtypes import resolve_dtypes
from feint.io.tables.estimators import Estimator, Network, encoded_categories, estimator_in
from feint.io.tables.table import Expected, Table, class_key, listing, load_table

_EXACT_SHARD, _SHARD = 64, 512
_CHECKED_ROWS, _MOST_RIVALS = 64, 2000
_HAVE_REGIONS = "scikit-learn's linear models, trees, forests, boosted trees and"


def opened(order: Order, loaded: Model) -> TableTask:
    if order.text is not None:
        raise InputError("A table of features has no column of text to attack. Leave that out.")
    estimator = estimator_in(loaded)
    table = _table(order, loaded, estimator)
    threat = as_features(order.threats[-1], len(table.names))
    bounds = loaded.bounds if _has_bounds(order, loaded, table, threat) else UNBOUNDED
    space = space_of(threat, table, bounds)
    table = resolve_dtypes(table, (~space.whole & (space.scale > 0))[space.owner])
    if not isinstance(order.threats[-1], Features) and bounds != UNBOUNDED:
        budgets.refuse_grey_levels(order.threats[-1], len(table.names), bounds)

    names = None if table.labels is None or estimator is not None else _class_names(table)
    model: Estimator | Network
    if estimator is not None:
        model, names = Estimator(estimator, table, Cost()), [str(name) for name in estimator.classes_]
    else:
        model = Network(loaded, table, _classes_seen(table, names), order.device)
    if model.random or loaded.reject is not None:
        cause = "is random" if model.random else "can reject an input"
        raise InputError(f"The model {cause}, which only arrays under a plain ball allow for. Give it (x, y) and Linf.")
    if names is not None and len(names) != len(model.classes):
        raise InputError(
            f"The model has {len(model.classes)} classes, and the labels are {listing(names)}. Give class numbers."
        )

    index = choose(len(table.values), table.origin, order.limit, order.seed)
    classes = names or [str(number) for number in model.classes]
    pool = table.values[:: -(-len(table.values) // _MOST_RIVALS)]
    with model.borrowed(order.seed):
        answers = model.answers(pool)
        regions = None if estimator is None else regions_of(estimator, space, table.texts)
        if regions is not None and not _agree(regions, space, pool, model):
            regions = None
    _check_attack(order.attack, threat, regions)
    exact = regions is not None and regions.exact and isinstance(order.attack, RegionExact | None)
    aims = None if order.target is None else _targets(order, index, classes, estimator is not None)

    notes = [*card_of(loaded).notes, *table.notes, *_notes(table, threat, space, bounds)]
    if table.labels is None:
        notes.append("The data has no labels, so the model's own predictions stand in for them.")
    elif estimator is None and names:
        notes.append(f"The classes are numbered in the order of the alphabet: {listing(names)}.")
    if estimator is not None and not exact and order.attack is None:
        notes.append("No exact method fits this estimator, so it was attacked by queries and nothing is certified.")
    details = {
        "names": table.names,
        "headings": table.headings,
        "texts": {str(at): [v if isinstance(v, str) else str(v) for v in own] for at, own in table.texts.items()},
        "types": {str(at): kind for at, kind in table.types.items()},
        "dtypes": {str(column): dtype_to_record(dtype) for column, dtype in table.dtypes.items()},
        "form": table.form,
        "index": index.tolist() if table.index is None else [table.index[at] for at in index],
        "exact": exact,
    }
    named = None if names == [str(number) for number in range(len(classes))] else names
    return (ExactTask if exact else TableTask)(
        subject=Subject(order.name, len(classes), table.labels is not None, named, kind="tables", details=details),
        index=index,
        shard_size=_EXACT_SHARD if exact else _SHARD,
        device=model.device,
        bounds=bounds,
        target=None if aims is None else (aims[index] if aims.ndim else aims).tolist(),
        given_target=None if aims is None else np.asarray(_plain(order.target)).tolist(),
        notes=notes,
        cost=model.cost,
        model=model,
        table=table,
        space=space,
        metric=THREATS[threat.metric.lower()],
        labels=None if table.labels is None else _numbers(table, classes)[index],
        regions=regions,
        rivals=space.encode(pool[~np.isnan(answers)]),
        rival_classes=answers[~np.isnan(answers)].astype(int),
        attack=order.attack,
        effort=order.effort,
        seed=order.seed,
    )


def _has_bounds(order: Order, loaded: Model, table: Table, threat: Features) -> bool:
    """Whether the user set `loaded.bounds`. A `feint.Model` that the user built declares its own, if the data fits."""
    if order.bounds is not None or loaded.bounds != (0, 1):
        return True
    numbers = np.delete(table.values, [*table.texts, *table.choices], axis=1)
    return isinstance(order.model, Model) and not threat.bounds and bool(((numbers >= 0) & (numbers <= 1)).all())


def _table(order: Order, loaded: Model, estimator: Any) -> Table:
    if estimator is None:
        owner = getattr(loaded.net, "__self__", None)
        if hasattr(owner, "fit") and type(owner).__module__.startswith("sklearn."):
            if hasattr(owner, "classes_"):
                raise InputError("mean and std are for networks. Put an estimator behind a scaler in a Pipeline.")
            raise InputError(f"{type(owner).__name__} is not a fitted classifier. Fit one, and give that.")
        return load_table(order.data, order.label, Expected())
    if str(order.device or "cpu") != "cpu":
        raise InputError(f"An estimator runs on the CPU, and not on {order.device}. Leave out the device.")
    classes = estimator.classes_
    if (isinstance(classes, list) and np.ndim(classes[0])) or len(classes) < 2:
        raise InputError("The estimator has several outputs, or only one class. Give one that picks one of several.")
    names = getattr(estimator, "feature_names_in_", None)
    expected = Expected(None if names is None else list(map(str, names)), getattr(estimator, "n_features_in_", None))
    table = load_table(order.data, order.label, replace(expected, classes=list(classes)))
    encoded = dict(encoded_categories(estimator, range(len(table.names))))
    # The estimator would read them as numbers, while the attack held them fixed as categories.
    for at in sorted(table.texts.keys() - encoded.keys() - table.types.keys()):
        if not any(isinstance(class_key(word), str) for word in table.texts[at]):
            raise InputError(f"The column {table.names[at]!r} holds numbers as text. Make it float, or category.")
    return table.knowing(encoded)


def _class_names(table: Table) -> list[str] | None:
    """Where the labels are words."""
    assert table.labels is not None
    labels = set(table.labels.tolist())
    return sorted(map(str, labels)) if any(isinstance(class_key(label), str) for label in labels) else None


def _classes_seen(table: Table, names: list[str] | None) -> int:
    if names is not None or table.labels is None:
        return len(names or ())
    return int(np.nan_to_num([class_key(label) for label in set(table.labels.tolist())]).clip(0, 1e5).max()) + 1


def _numbers(table: Table, classes: list[str]) -> np.ndarray:
    assert table.labels is not None
    known: dict[Any, int] = {class_key(name): at for at, name in enumerate(classes)}
    exact, labels = {name: at for at, name in enumerate(classes)}, table.labels.tolist()
    numbers = {label: exact.get(str(label), known.get(class_key(label))) for label in set(labels)}
    for row, label in enumerate(labels):
        if numbers[label] is None:
            shown = f"{label:g}" if isinstance(label, float) else repr(label)
            raise InputError(
                f"Row {row} of {table.origin} has the label {shown}, and the model's classes are {listing(classes)}. "
                "Give the labels that it was trained on."
            )
    return np.array([numbers[label] for label in labels])


def _plain(target: Any) -> Any:
    return target.tolist() if isinstance(target, Tensor) or hasattr(target, "tolist") else target


def _targets(order: Order, index: np.ndarray, classes: list[str], by_value: bool) -> np.ndarray:
    """An estimator's classes go by their values, as its labels do."""
    given = np.asarray(_plain(order.target))
    if by_value:
        known = {class_key(name): at for at, name in enumerate(classes)}
        for name in (name for name in set(given.ravel().tolist()) if class_key(name) not in known):
            raise InputError(f"The target {name!r} is not among the model's classes: {listing(classes)}.")
        given = np.array([known[class_key(name)] for name in given.ravel().tolist()]).reshape(given.shape)
    return targets.resolve(given, Data(index, unread, None, class_names=classes), len(classes), order.limit is not None)


def _agree(regions: Regions, space: Space, rows: np.ndarray, model: Estimator | Network) -> bool:
    """Whether the model answers as its regions say, which another version of scikit-learn might not.

    It is asked about mixtures of rows, which lie nearer to its boundaries than rows do.
    """
    if not regions.exact:
        return True
    mixed = np.random.default_rng(0).integers(len(rows), size=(_CHECKED_ROWS, len(space)))
    points = np.take_along_axis(space.encode(rows), mixed, 0)
    if np.isnan(answers := model.answers(space.decode(points))).any():
        return False
    scores = regions.scores(points)
    own = scores[np.arange(len(points)), answers.astype(int)]
    return bool((own >= scores.max(1) - 1e-4 * np.abs(scores).max(1)).all())


def _check_attack(attack: Attack | None, threat: Features, regions: Regions | None) -> None:
    others = f"{FeatureSearch.__name__} takes any model"
    if isinstance(attack, RegionExact) and not (regions is not None and regions.exact):
        raise InputError(f"RegionExact is for {_HAVE_REGIONS} 1-NN. {others}.")
    if isinstance(attack, RegionApprox) and regions is None:
        raise InputError(f"RegionApprox is for {_HAVE_REGIONS} k-NN. {others}.")
    if attack is None or isinstance(attack, TableAttack):
        return
    ours = ", ".join(method.__name__ for method in METHODS.values() if issubclass(method, TableAttack))
    if threat.metric not in attack.norms:
        raise InputError(f"{attack.name} does not work on a table in {threat.metric}. Try {ours}.")
    if isinstance(attack, TransferAttack | Fitted) or attack.past_success:
        raise InputError(
            f"{attack.name} does not work on a table. Give the features as an array, with their range as "
            f"bounds=(low, high), or try {ours}."
        )
    if threat.eps is None and not attack.minimal:
        raise InputError(f"{attack.name} needs a budget. Give one, or use FeatureSearch.")


def _notes(table: Table, threat: Features, space: Space, bounds: tuple[float, float]) -> list[str]:
    """What the limits come to, where the user may expect otherwise."""
    notes, names, free = [], np.array(table.names)[space.first], space.scale > 0
    if bounds == UNBOUNDED and not threat.bounds:
        notes.append("No bounds were given, so the features were free to take any value.")
    spans = np.ptp(table.values[:, space.first].astype(float), axis=0)[free & ~space.categorical]
    if not threat.scale and (spans := spans[spans > 0]).size and spans.max() > 100 * spans.min():
        notes.append(
            f"The budget is the same for features whose ranges run from {spans.min():.3g} to {spans.max():.3g}. "
            "Features with scale=std measures each in its own units."
        )
    stuck = free & space.whole & (1 / space.unit > (math.inf if threat.eps is None else threat.eps))
    if stuck.any():
        notes.append(
            f"One step or change of category costs more than the budget in {listing(names[stuck].tolist())}, so those "
            "were left as they are. A larger scale for them lets them change."
        )
    return notes
