"""The floating-point arithmetic that certificates assume, and the worst-case error of its sums."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

ELEMENTWISE_ERROR = 3
"""The relative error of an elementwise step, in units of the precision, for the model and the bounds together."""
FLOAT64_PRECISION = torch.finfo(torch.float64).eps

_OPERATIONS = ("matmul", "conv", "rnn")
_FLAGS = [
    ("generic", "all"),
    *((backend, name) for backend in ("cuda", "mkldnn") for name in ("all", *_OPERATIONS)),
]
"""PyTorch's `fp32_precision` flags as (backend, operation). Each follows those that it can inherit from."""


def bound_addition_error(precision: float, term_count: int) -> float:
    """The error of one addition in a sum of `term_count` terms, relative to the largest exact partial sum.

    It is the unit roundoff, times a factor for the higher-order terms of the sum and of the error bound itself.
    """
    return precision / 2 * math.exp(precision * term_count)


def bound_sum_error(precision: float, term_count: int) -> float:
    """The error of a sum of `term_count` products in any order, relative to the sum of their absolute values."""
    return (term_count + 2) * bound_addition_error(precision, term_count)


def has_reduced_precision(device: torch.device) -> bool:
    """Whether PyTorch's flags let float32 products on `device` run in TF32 or bfloat16."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    return any(torch._C._get_fp32_precision_getter(backend, name) not in ("none", "ieee") for name in _OPERATIONS)


class _IeeeOverride:
    """Sets the process-wide flags to IEEE from the first entry to the last exit, over all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._saved: dict[tuple[str, str], str] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._entry_count += 1
            # A getter resolves inheritance, and writing its value back would pin an inherited flag. Once its
            # parents are "ieee", a flag with any other value was set explicitly, so it can be restored exactly.
            for flag in _FLAGS:
                if (value := torch._C._get_fp32_precision_getter(*flag)) != "ieee":
                    self._saved[flag] = value
                    torch._C._set_fp32_precision_setter(*flag, "ieee")

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            while self._entry_count == 0 and self._saved:
                flag, value = self._saved.popitem()
                torch._C._set_fp32_precision_setter(*flag, value)


_IEEE_OVERRIDE = _IeeeOverride()


@contextmanager
def use_ieee_arithmetic() -> Iterator[None]:
    """Disable TF32, bfloat16 products and autocast. Afterwards every flag has its previous state."""
    with _IEEE_OVERRIDE, torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
