"""A worker's life: it runs one errand after another, and holds on to what they need."""

import gc
import time
import traceback
from importlib import import_module
from typing import Any

from feint.core.errors import InputError
from feint.core.limits import Limits, enforce_limits
from feint.evaluation.spread.link import Line

_REPORT_SECONDS = 0.5


class _DriverLimits(Limits):
    """Reserves each pass with the driver, which holds the one count for all workers and ends them at `max_queries`."""

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line = line

    def reserve_queries(self, count: int) -> None:
        if count:
            self._line.tell("queries", count)
            self._line.hear()


def serve(line: Line) -> None:
    gc.disable()  # it would walk PyTorch's objects again and again while they are made
    import_module("feint.evaluation.request")
    from feint.evaluation.spread.packing import pack, unpack, versions

    gc.freeze()
    gc.enable()
    held: dict[str, Any] = {}
    reported = 0.0

    def progress(stage: str, share: float) -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            line.tell("progress", (stage, float(share)))

    line.tell("ready", versions())
    while True:
        needs, work, is_metered = line.hear()
        try:
            while needs:
                key, packed = needs.popitem()
                held[key] = unpack(packed)
                del packed
            with enforce_limits(_DriverLimits(line) if is_metered else Limits()):
                line.tell("done", pack(unpack(work)(held, progress)))
        except InputError as error:
            line.tell("failed", (True, str(error)))
        except Exception:
            line.tell("failed", (False, traceback.format_exc()))


if __name__ == "__main__":
    serve(Line())
