import pickle
from typing import TYPE_CHECKING

from feint.core import pickling

if TYPE_CHECKING:
    from decimal import Decimal


def test_annotations_that_only_a_type_checker_can_read_stay_behind():
    def power(base: Decimal, exponent: int = 2, *, start: Decimal = 1) -> Decimal:
        return start if exponent == 0 else base * power(base, exponent - 1, start=start)

    power.unit = "m"
    copy = pickle.loads(pickling.dumps(power))
    assert copy(3) == 9 and vars(copy) == vars(power) == {"unit": "m"}
    assert copy.__annotations__["base"] == "Decimal" and power.__annotate__ is not None
