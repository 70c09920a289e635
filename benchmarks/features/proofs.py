"""Bounds, smoothing and VNN-LIB. The peers of the first and the last do not install with pip: ../proofs.py has them."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch

import feint
from features import Job, Scratch
from features.subjects import subject

_SIGMA, _DRAWS = 0.1, 5000


def certify(scratch: Scratch, large: bool) -> Job:
    case = subject(scratch, "convnet", 100 if large else 10)
    return Job(
        str(case),
        partial(feint.certify, case.model, case.data, feint.Linf(0.02)),
        lambda: ["certify", *case.files, "--eps", 0.02],
        lambda result: f"{result.counts['certified']} certified",
    )


def smoothing(scratch: Scratch, large: bool) -> Job:
    """The labels are the model's own answers, so that both sides take every draw on nearly every sample."""
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    case = subject(scratch, "convnet", 20 if large else 2)
    np.savez(path := scratch.fresh(".npz"), x=case.x.numpy())
    loss = torch.nn.CrossEntropyLoss()
    peer = PyTorchRandomizedSmoothing(case.model, loss, (1, 28, 28), 10, sample_size=100, scale=_SIGMA)
    return Job(
        f"{case} x {_DRAWS:,} draws",
        lambda: feint.certify(case.model, case.x, feint.L2(), sigma=_SIGMA, draws=_DRAWS).rows.proved.clip(0),
        lambda: ["certify", case.files[0], path, *case.files[2:], "--sigma", _SIGMA, "--draws", _DRAWS],
        lambda radii: f"radius {radii.mean():.3f}",
        {"ART": lambda: peer.certify(case.x.numpy(), _DRAWS, 256)[1]},
    )


def verify(scratch: Scratch, large: bool) -> Job:
    """A random network's first output must stay below a little more than the most that sampling finds."""
    from onnx import TensorProto, helper, numpy_helper, save

    random, widths = np.random.default_rng(0), [5, *[50 if large else 20] * (3 if large else 2), 2]
    nodes, weights, name, values = [], [], "x", random.uniform(-1, 1, (100_000, 5))
    for at, (inputs, outputs) in enumerate(pairwise(widths)):
        weight, bias = random.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)), random.normal(0, 0.1, outputs)
        weights += [numpy_helper.from_array(np.float32(t), f"{kind}{at}") for kind, t in (("w", weight), ("b", bias))]
        if at:
            nodes.append(helper.make_node("Relu", [name], [name := f"h{at}"]))
        nodes.append(helper.make_node("Gemm", [name, f"w{at}", f"b{at}"], [name := f"z{at}"]))
        values = (values.clip(0) if at else values) @ weight + bias
    ends = [[helper.make_tensor_value_info(end, TensorProto.FLOAT, [1, size])] for end, size in (("x", 5), (name, 2))]
    graph = helper.make_graph(nodes, "random", *ends, weights)
    network, spec = scratch.fresh(".onnx"), scratch.fresh(".vnnlib")
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), network)
    lines = [f"(declare-const X_{at} Real) (assert (>= X_{at} -1)) (assert (<= X_{at} 1))" for at in range(5)]
    limit = values[:, 0].max() + 0.3 * np.ptp(values[:, 0])
    spec.write_text(
        "\n".join([*lines, f"(declare-const Y_0 Real) (declare-const Y_1 Real) (assert (>= Y_0 {limit:f}))"])
    )
    return Job(
        f"{sum(widths[1:-1])} ReLUs",
        partial(feint.verify, network, spec, timeout=20),
        lambda: ["verify", network, spec, "--timeout", 20],
        lambda verdict: verdict.answer,
    )


FEATURES = {"certify": certify, "smoothing": smoothing, "verify": verify}
