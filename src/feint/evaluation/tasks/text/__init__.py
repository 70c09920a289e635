"""The task for text."""

from feint.core.threats.wording import Wording
from feint.evaluation.tasks.base import Order, Task
from feint.io.text.models import reads_text


def open_task(order: Order) -> Task | None:
    if not isinstance(order.threats[0], Wording) and not reads_text(order.model):
        return None
    from feint.evaluation.tasks.text.opening import open_text

    return open_text(order)
