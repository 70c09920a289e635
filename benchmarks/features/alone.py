"""The calls that need a process of their own: a first call, and one whose peak memory counts.

python -m features.alone first WEIGHTS DATA, or python -m features.alone stream DATA [OUT]
"""

import sys
import time

import numpy as np
import torch
from safetensors.torch import load_file

import feint
from features import models
from feint import evaluate


def first(weights: str, data: str) -> None:
    net, arrays = models.convnet(), np.load(data)
    net.load_state_dict(load_file(weights))
    x, y = torch.from_numpy(arrays["x"]) / 255, torch.from_numpy(arrays["y"])
    started = time.perf_counter(), time.process_time()
    evaluate(net, (x, y), feint.Linf(0.05))
    print(time.perf_counter() - started[0], time.process_time() - started[1])


def stream(data: str, out: str | None = None) -> None:
    result = evaluate(models.photonet(), data, feint.Linf(8 / 255), out=out)
    assert len(result.adversarial) == result.samples and result.adversarial[-1].any()


if __name__ == "__main__":
    {"first": first, "stream": stream}[sys.argv[1]](*sys.argv[2:])
