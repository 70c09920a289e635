"""The throughput of each preprocessing step that ART has too.

python benchmarks/fast_defenses.py MATERIAL_FOLDER [--quick]

ART's figure is the best over its NumPy and PyTorch versions (which needs kornia), and over two batch sizes.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import material
import torch
from art.defences import preprocessor as art
from torch import Tensor

import feint
from feint import defenses

Step = Callable[[Tensor], object]


def on_arrays(step: Callable[..., object]) -> Step:
    return lambda x: step(x.numpy())


def medians(size: int) -> list[Step]:
    in_torch = art.SpatialSmoothingPyTorch(size, channels_first=True, device_type="cpu")
    return [on_arrays(art.SpatialSmoothing(size, channels_first=True)), in_torch.forward]


@torch.no_grad()
def rate(steps: list[Step], x: Tensor, clock: Callable[[], float], seconds: float) -> float:
    """Images a second at best. Each step gets a whole batch and a quarter of it, for about so many seconds."""
    best = 0.0
    for step in steps:
        for batch in (x, x[: len(x) // 4]):
            timer = timeit.Timer(lambda: step(batch), timer=clock)  # noqa: B023
            repeats = max(2, min(int(seconds / timer.timeit(1)), 200))
            best = max(best, len(batch) / min(timer.repeat(repeats, 1)))
    return best


def main(folder: Path, quick: bool) -> None:
    peers = {
        "bitdepth:4": [on_arrays(art.FeatureSqueezing((0, 1), 4))],
        "jpeg:75": [on_arrays(art.JpegCompression((0, 1), 75, channels_first=True))],
        **{f"median:{size}": medians(size) for size in (2, 3, 5)},
    }
    clock, seconds = (time.process_time, 0.03) if quick else (time.perf_counter, 0.15)
    small = [material.case(folder, name, feint.Linf(), 256).x for name in ("mnist_kw_linf01", "cifar_marabou_plain")]
    large = material.imagenet(folder, feint.Linf(), 4 if quick else 8).x
    print("| Step | Images | feint, images a second | ART at its best | Ratio |\n|---|---|---:|---:|---:|")
    for x in (*small, torch.nn.functional.interpolate(large, 96, mode="area").repeat(4, 1, 1, 1), large):
        for name, others in peers.items():
            ours, theirs = (rate(steps, x, clock, seconds) for steps in ([defenses.parse(name)], others))
            shape = "x".join(map(str, x.shape[1:]))
            print(f"| `{name}` | {shape} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--quick", action="store_true", help="few repeats by processor time, to see that it runs")
    options = parser.parse_args()
    main(options.material, options.quick)
