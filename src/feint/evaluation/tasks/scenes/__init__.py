"""The task for detectors and segmenters."""

from feint.attacks.scenes.goals import NORMS
from feint.core.errors import InputError
from feint.evaluation.tasks.base import Order, Task
from feint.io.scenes import find_scenes


def open_task(order: Order) -> Task | None:
    if (source := find_scenes(order.data)) is not None:
        from feint.evaluation.tasks.scenes.opening import open_scenes  # with Pillow, which other jobs can do without

        return open_scenes(order, source)
    if order.attack is not None and order.attack.norms == NORMS:
        raise InputError(
            f"{order.attack.name} works in images with boxes or masks, for a detector or a segmenter.\n"
            "Give a COCO file, (images, targets) or (images, masks). For a classifier, use PGD."
        )
    return None
