"""Every feature through Python and the command line, on a small and a large input, beside its peer where it has one.

    python benchmarks/product.py FASHION_MNIST [--only FEATURE ...] [--size small large] [--no-commands] [--busy]
    python benchmarks/product.py FASHION_MNIST --stream 50000 [--only python command python-out command-out]

The second form streams images of 224 by 224 through a small model. It needs 1 MB of temporary disk an image.
"""

import argparse
import io
import logging
import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np
import torch
from features import Feature, Job, Scratch, kinds, models, proofs, searches, workflows
from features.subjects import subject

FEATURES: dict[str, Feature] = searches.FEATURES | proofs.FEATURES | kinds.FEATURES | workflows.FEATURES
STREAMS = ("python", "command", "python-out", "command-out")
_SHORT_CALL = 1.5
_PHOTO = (3, 224, 224)


@dataclass(frozen=True)
class Process:
    seconds: float
    gibibytes: float
    output: str


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


class Bench:
    def __init__(self, scratch: Scratch, busy: bool, commands: bool) -> None:
        self.scratch, self.busy, self.commands = scratch, busy, commands

    def clock(self) -> float:
        return time.process_time() + sum(os.times()[2:4]) if self.busy else time.perf_counter()

    def call(self, work: Callable[[], Any], again: bool) -> tuple[Any, float]:
        """What `work` returns, and its seconds. A first call may import libraries, so a short one is made twice."""
        times: list[float] = []
        while not times or (len(times) == 1 and (again or times[0] < _SHORT_CALL)):
            torch.manual_seed(0), np.random.seed(0)
            with redirect_stderr(io.StringIO()):  # some peers cannot turn their progress bars off
                start, returned = self.clock(), work()
            times.append(self.clock() - start)
        return returned, min(times)

    def process(self, *words: object) -> Process:
        """Run a module, from Python's start to its end."""
        with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
            start, command = self.clock(), [sys.executable, "-m", *map(str, words)]
            child = subprocess.Popen(command, stdout=output, stderr=errors, cwd=Path(__file__).parent)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = self.clock() - start
            output.seek(0), errors.seek(0)
            if child.returncode:
                sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
            return Process(seconds, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), output.read())

    def feature(self, name: str, job: Job, large: bool) -> None:
        returned, seconds = self.call(job.python, not large)
        command = f"{self.process('feint', *job.command()).seconds:.1f}" if self.commands else ""
        beside = [""] * 4
        if job.peers:
            calls = {peer: self.call(work, False) for peer, work in job.peers.items()}
            peer, (found, theirs) = min(calls.items(), key=lambda call: call[1][1])
            beside = [peer, job.outcome(found), f"{theirs:.2f}", f"{theirs / seconds:.1f}"]
        line(name, job.given, job.outcome(returned), f"{seconds:.2f}", command, *beside)

    def start(self) -> None:
        """The fixed costs."""
        case = subject(self.scratch, "convnet", 10)
        first = self.process("features.alone", "first", case.files[-1], case.files[1]).output.split()[self.busy]
        line("first `evaluate` after imports", case, "", f"{float(first):.2f}", *[""] * 5)
        for name, words, tries in (
            ("`feint --help`", ("feint", "--help"), 5),
            ("`import torch` alone", ("features.models",), 2),
        ):
            line(name, "", "", "", f"{min(self.process(*words).seconds for _ in range(tries)):.2f}", *[""] * 4)

    def stream(self, count: int, ways: list[str]) -> None:
        """The images are noise in one .npy file, and their labels the model's own answers."""
        needed = count * np.prod(_PHOTO) * (1 + 4 / 0.75)
        if shutil.disk_usage(self.scratch.folder).free < needed:
            sys.exit(f"This needs {needed / 2**30:.0f} GiB in {self.scratch.folder}. Set TMPDIR to a larger disk.")
        data, random = self.scratch.fresh(".npy"), np.random.default_rng(0)
        with data.open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "|u1", "fortran_order": False, "shape": (count, *_PHOTO)}
            )
            for _ in range(count):
                file.write(random.bytes(np.prod(_PHOTO)))
        print(
            "| `evaluate` through | Images | Seconds | Images a second | Peak memory, GiB |\n|---" + "|---:" * 4 + "|"
        )
        call = ["features.alone", "stream", data]
        command = ["feint", "evaluate", f"{models.__file__}:photonet", data, "--eps", "8/255"]
        for way in ways:
            out = self.scratch.fresh()
            words = dict(zip(STREAMS, (call, command, [*call, out], [*command, "--out", out]), strict=True))[way]
            done = self.process(*words)
            shutil.rmtree(out, ignore_errors=True)
            line(way, f"{count:,}", f"{done.seconds:.0f}", f"{count / done.seconds:.0f}", f"{done.gibibytes:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fashion", type=Path, help="the folder of Fashion-MNIST's idx files")
    parser.add_argument("--only", nargs="+", choices=["start", *FEATURES, *STREAMS], metavar="FEATURE")
    parser.add_argument("--size", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--no-commands", action="store_true", help="time only the Python calls")
    parser.add_argument("--stream", type=int, metavar="IMAGES", help="measure peak memory, and nothing else")
    parser.add_argument("--busy", action="store_true", help="count processor time on one thread, for a busy machine")
    options = parser.parse_args()
    if options.busy:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command might compile its libraries afresh
    with TemporaryDirectory() as folder:
        bench = Bench(Scratch(Path(folder), options.fashion.absolute()), options.busy, not options.no_commands)
        if options.stream:
            bench.stream(options.stream, [way for way in STREAMS if way in (options.only or STREAMS)])
            return
        line("Feature", "Input", "Result", "Python, s", "Command, s", "Peer", "Its result", "Its seconds", "Ratio")
        print("|---|---|---|---:|---:|---|---|---:|---:|")
        if not options.only or "start" in options.only:
            bench.start()
        for name in (name for name in FEATURES if name in (options.only or FEATURES)):
            for large in (size == "large" for size in options.size):
                if job := FEATURES[name](bench.scratch, large):
                    bench.feature(name, job, large)


if __name__ == "__main__":
    main()
