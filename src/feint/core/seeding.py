"""Running the user's code repeatably, with no trace on the global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import numpy as np
import torch

from feint.core.errors import InputError
from feint.core.process_lock import lock_process_state


def reseed(seed: int) -> None:
    """Seed the global generators. Call it only inside `seeded`."""
    random.seed(int(seed))
    np.random.seed(seed % 2**32)
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(int(seed) % 2**63)


@contextmanager
def seeded(*owners: object, seed: int = 0) -> Iterator[None]:
    """Seed the global generators; afterwards restore them, and the `generator` of each of `owners`.

    It holds the process lock, so the block may also change other process-wide state.
    """
    with lock_process_state(), _restore_generators(owners):
        reseed(seed)
        yield


@contextmanager
def _restore_generators(owners: tuple[object, ...]) -> Iterator[None]:
    own = [getattr(owner, "generator", None) for owner in owners]
    generators = [torch.default_generator, *torch.cuda.default_generators, *own]
    states = [(g, g.get_state()) for g in generators if isinstance(g, torch.Generator)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)


def check_seed(seed: object) -> None:
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise InputError(f"The seed must be a whole number from 0 up, not {seed!r}.")
