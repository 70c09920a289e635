"""What surrounds a long command: its progress display, and the start of its timeout."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from feint.cli.output import stdout_to_stderr
from feint.core.limits import Limits, backdate_timeout
from feint.core.progress import announce_stage, progress_bar


@contextmanager
def start_job(timeout: float | None, max_queries: int | None) -> Iterator[dict[str, Any]]:
    """Yield the job's `progress` and limit arguments. The display and `timeout` start before PyTorch is imported."""
    Limits(timeout, max_queries)  # validates both
    with backdate_timeout(time.monotonic()), stdout_to_stderr(), progress_bar() as progress:
        if "torch" not in sys.modules:
            announce_stage("Importing PyTorch")
            import_module("torch")
            announce_stage("Loading")
        yield {"progress": progress, "timeout": timeout, "max_queries": max_queries}
