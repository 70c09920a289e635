"""The ranges of the numbers that set up a transfer attack or one of its pieces."""

from feint.core.numbers import check_number

Limits = dict[str, tuple[float, float]]
_WHOLE = frozenset({"copies", "blocks", "queries", "seeds", "epochs"})


def check_limits(owner: object, limits: Limits) -> None:
    for name, (low, high) in limits.items():
        check_number(owner, name, low, high, whole=name in _WHOLE)
