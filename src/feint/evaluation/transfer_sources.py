"""The surrogates that a user names, loaded and checked before the long work."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint import io
from feint.attacks.transfer.substitute import Substitute
from feint.attacks.transfer.surrogates import Labelled, Surrogate
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.io.fingerprint import hash_description
from feint.io.paths import spec_of

_SUBSTITUTE = "substitute"
_LEAST_TRIED, _MOST_TRIED, _TRIED_ENTRIES = 24, 128, 1 << 18


@dataclass(frozen=True)
class Sources:
    """What the examples of a job are made on. With no entries, that is the model itself."""

    entries: list[Surrogate | Substitute]
    specs: list[str | None]
    """Each entry as the command line names it, or None for an object."""
    data: Data
    head: Tensor
    labelled: Labelled
    """Some samples from all over the data, with their labels, to try the surrogates on."""

    @classmethod
    def of(cls, surrogates: Any, model: Model, data: Data, head: Tensor) -> Sources:
        """`surrogates` is a list of models in any form, `Substitute`s and `substitute[:QUERIES]`; or one of these."""
        given = surrogates if isinstance(surrogates, list | tuple) else [] if surrogates is None else [surrogates]
        specs = list(map(spec_of, given))
        labelled = cache(partial(_labelled, model, data, head[0].numel()))
        return cls([_entry(spec, model, head, labelled) for spec in given], specs, data, head, labelled)

    @property
    def names(self) -> list[str]:
        return [entry.name if isinstance(entry, Surrogate) else "a substitute" for entry in self.entries]

    def fingerprint(self) -> str:
        """A digest that tells whether a stored run was made on these."""
        parts = [
            io.fingerprint_model(entry.model, entry.adapter(self.head[:1])) if isinstance(entry, Surrogate) else entry
            for entry in self.entries
        ]
        return hash_description(parts)


def _labelled(model: Model, data: Data, entries: int) -> tuple[Tensor, Tensor]:
    # Not the first ones: folders come sorted by class, and a network that always gives that class would pass.
    count = min(max(_TRIED_ENTRIES // entries, _LEAST_TRIED), _MOST_TRIED, len(data))
    rows = np.sort(np.random.default_rng(0).choice(len(data), count, replace=False))
    x = data.read(data.index[rows])
    if data.labels is not None:
        return x, torch.as_tensor(data.labels[rows])
    with model.borrowed():
        return x, Oracle.exact(model).scores(x.to(model.device)).argmax(1).cpu()


def _entry(spec: Any, model: Model, head: Tensor, labelled: Labelled) -> Surrogate | Substitute:
    if isinstance(spec, str) and spec.partition(":")[0].lower() == _SUBSTITUTE:
        _, colon, queries = spec.partition(":")
        if colon and not queries.isdecimal():
            raise InputError(f"A substitute takes a number of queries, as in substitute:2000, not {spec!r}.")
        spec = Substitute(int(queries)) if colon else Substitute()
    if not isinstance(spec, Substitute):
        return Surrogate.load(spec, model, head, labelled)
    spec.check(head[0].numel())
    return spec
