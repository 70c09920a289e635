"""The estimated work of one sample's search. It follows from rules, never from the clock, so that a seed repeats."""

from collections.abc import Sequence
from dataclasses import dataclass

from feint.core.attack import Access, Attack
from feint.core.settings import Settings
from feint.core.threat import Threat
from feint.evaluation.search.efforts import EFFORTS
from feint.evaluation.spread.place import kind_of
from feint.twin.tape import LAYERS, Recording

_CPU_FLOPS_PER_SECOND = 1e11  # on two cores
_GPU_FLOPS_PER_SECOND = 3e13
_PASSES_PER_GRADIENT = 2
_GRADIENT_COUNTS = {"quick": 25, "standard": 45, "thorough": 250}
_MINIMIZATION_FACTOR = 5  # with no budget, no sample leaves the search early
_LABEL_FACTOR = 4  # two attacks, each with twice the queries
_SUITE_PASSES = 10_000
_PROOF_PASSES = 1_000
_DEFAULT_ATTACK_STEPS = 100
_OPAQUE_FLOPS_PER_VALUE = 1e5  # between a ResNet-50 on ImageNet and a ResNet-18 on CIFAR-10
_MIN_OPAQUE_FLOPS = 1e7
_PRODUCTS = LAYERS | {"matmul", "__matmul__", "mm", "addmm", "bmm", "einsum"}


@dataclass(frozen=True)
class Workload:
    """The estimate for one sample."""

    pass_count: float = 1
    """In forward passes."""
    seconds: float = 0
    """On reference hardware of the job's device type."""


def estimate_workload(settings: Settings, pass_count: float, flops: float) -> Workload:
    """Return the workload of `pass_count` forward passes of `flops` each, and of the time that `prove` allows."""
    speed = _CPU_FLOPS_PER_SECOND if kind_of(settings.device) == "cpu" else _GPU_FLOPS_PER_SECOND
    return Workload(pass_count, pass_count * flops / speed + (settings.prove or 0))


def estimate_pass_count(settings: Settings, threats: Sequence[Threat], attack: Attack | None, access: Access) -> float:
    """Return the forward passes in the search of one sample, on a model that reveals `access`."""
    if settings.smoothing:
        return settings.smoothing["draws"]
    if settings.suite:
        return _SUITE_PASSES
    if attack is not None:
        steps = getattr(attack, "steps", _DEFAULT_ATTACK_STEPS) * _PASSES_PER_GRADIENT
        return getattr(attack, "queries", steps) * getattr(attack, "restarts", 1)
    pass_count = estimate_search_passes(settings.effort or "standard", access, threats[-1].eps is not None)
    search_count = len(threats[-1].members) * (len(threats) + 1) / 2  # a smaller budget searches fewer samples
    return pass_count * search_count + (_PROOF_PASSES if settings.proof else 0)


def estimate_search_passes(effort: str, access: Access, budgeted: bool) -> float:
    """Return the forward passes that `evaluate` spends on one sample under one threat."""
    if access == "gradients":
        return _PASSES_PER_GRADIENT * _GRADIENT_COUNTS[effort] * (1 if budgeted else _MINIMIZATION_FACTOR)
    return EFFORTS[effort].queries * (_LABEL_FACTOR if access == "labels" else 1)


def estimate_opaque_flops(value_count: int) -> float:
    """Return the forward cost to assume for a model whose operations are invisible, on inputs of `value_count`."""
    return max(_MIN_OPAQUE_FLOPS, _OPAQUE_FLOPS_PER_VALUE * value_count)


def is_opaque(recording: Recording) -> bool:
    """Whether the model's layers run outside PyTorch's function dispatch, as in NumPy, TorchScript or a service."""
    return not any(call.name in _PRODUCTS for call in recording.calls)
