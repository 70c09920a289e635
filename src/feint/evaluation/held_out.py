"""Which samples a fitted attack learns from, and which it is scored on."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from feint import io
from feint.attacks.fitted import Fitted
from feint.attacks.fitted.scope import Scope
from feint.attacks.fitted.seen import marks
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.text import counted


class Split(NamedTuple):
    lessons: Data
    """Empty where there is nothing to fit."""
    scored: Data
    notes: list[str]


def split(method: Fitted, data: Data, extra: Data | None, scope: Scope, seed: int) -> Split:
    """Fit on `extra` if given, else on half of `data`. Copies of a sample that is fitted on are never scored."""
    nothing = data.take(np.zeros(len(data), bool))
    if extra is not None and (method.fitted or not method.needs_samples):
        raise InputError(f"This {method.name} has nothing left to fit. Leave out the data to fit on.")
    if not method.needs_samples:
        return Split(nothing, data, [])
    known, notes = marks(data, scope.bounds), []
    seen: np.ndarray
    if method.fitted:
        lessons, seen = nothing, np.isin(known, method.learned.seen).sum(1) > 0
    elif extra is not None:
        if (shape := tuple(extra.read(extra.index[:1]).shape[1:])) != scope.shape:
            raise InputError(f"The samples to fit on are shaped {shape}, and the others {scope.shape}. Use one shape.")
        lessons, seen = extra, np.isin(known, marks(extra, scope.bounds)).sum(1) > 0
        notes.append(f"{method.name} was fitted on {counted(len(extra), 'other sample')}.")
    else:
        distinct = np.unique(known[:, 0])
        if len(distinct) < 2:
            raise InputError(f"{method.name} needs samples to fit on and others to score. Give more, or --fit-data.")
        seen = np.isin(known[:, 0], np.random.default_rng(seed).permutation(distinct)[: len(distinct) // 2])
        note = f"{method.name} was fitted on {counted(int(seen.sum()), 'sample')}, and is scored on the others only."
        return Split(data.take(seen), data.take(~seen), [note])
    if seen.all():
        raise InputError(f"{method.name} is fitted on all of these samples. Score it on samples that it has not seen.")
    if seen.any():
        notes.append(f"Left out of the figures: {counted(int(seen.sum()), 'sample')} that it was fitted on.")
    return Split(lessons, data.take(~seen), notes)


def origins(method: Fitted, lessons: Data) -> dict[str, Any]:
    """What the examples depend on besides the settings, so that a folder refuses a run with anything else."""
    facts = {name: io.fingerprint_model(net) for name, net in method.given.items()}
    if not method.fitted:
        return facts | ({"fitted_on": io.fingerprint_data(lessons)} if len(lessons) else {})
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in method.learned.net.state_dict().values())
    return facts | {"fitted": hashlib.sha256(weights).hexdigest()}
