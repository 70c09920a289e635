"""Calls leave process-wide state unchanged, and concurrent calls give the serial results."""

import copy
import multiprocessing
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import toy
from torch import nn

import feint
from feint.attacks import PGD, Universal
from feint.core import process_lock
from feint.core.modes import differentiable
from feint.core.seeding import seeded
from feint.defenses import MagNet
from feint.proofs.arithmetic import use_ieee_arithmetic
from feint.twin.layered import Layered, Layers

THREAT = feint.Linf(toy.EPS)


class Noise(nn.Module):
    def forward(self, x):
        time.sleep(0)  # releases the GIL, so that unserialized threads interleave
        return x + 0.03 * torch.randn_like(x)


def create_training_net(*layers):
    return nn.Sequential(*layers, nn.BatchNorm2d(1), toy.net()).train()


def capture_state(net):
    cudnn = torch.backends.cudnn
    return {
        "modes": [module.training for module in net.modules()],
        "tensors": {name: tensor.tolist() for name, tensor in net.state_dict().items()},
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "flags": (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),
        "filters": list(warnings.filters),
        "streams": (sys.stdout, sys.stderr),
        "hooks": len(nn.modules.module._global_forward_pre_hooks),
    }


def run_concurrently(*calls):
    barrier = threading.Barrier(len(calls))

    def run_call(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run_call, calls))


@pytest.mark.parametrize("is_shared", [True, False])
def test_concurrent_calls_on_a_random_model_give_the_serial_results(is_shared):
    net, data = create_training_net(Noise()), toy.samples(8)
    other = net if is_shared else copy.deepcopy(net)
    calls = [
        lambda: feint.attack(net, data, THREAT, PGD(steps=3), seed=1).adversarial.tolist(),
        lambda: feint.attack(other, data, THREAT, PGD(steps=3), seed=2).adversarial.tolist(),
    ]
    expected = [call() for call in calls]
    state = capture_state(net)
    assert run_concurrently(*calls) == expected
    assert capture_state(net) == state


def test_different_calls_share_a_module():
    net, data, training_data = create_training_net(), toy.samples(24), toy.samples(200)
    calls = [
        lambda: feint.evaluate(net, data, THREAT, effort="quick").rows.robust.tolist(),
        lambda: feint.certify(net, data, THREAT, method="ibp", effort="quick").certified_accuracy,
        lambda: Universal(epochs=1).fit(net, data, THREAT).fitted,
        lambda: MagNet().fit(net, training_data, THREAT, epochs=1).fitted,
    ]
    expected = [call() for call in calls]
    state = capture_state(net)
    assert run_concurrently(*calls) == expected
    assert capture_state(net) == state


def test_training_overlaps_no_other_call():
    data = toy.samples(24)
    nets = [create_training_net(Noise()) for _ in range(2)]

    def train_net(net):
        feint.train(net, data, THREAT, "fast", epochs=1, validation=4, augment="none")
        return capture_state(net)["tensors"]

    def run_study():
        study = feint.studies.Grid(THREAT, compare=False)
        return feint.study(study, observed_net, data, limit=4).to_dict()["table"]

    observed_net = create_training_net()
    expected = [train_net(nets[0]), run_study()]
    state = capture_state(observed_net)
    assert run_concurrently(lambda: train_net(nets[1]), run_study) == expected
    assert capture_state(observed_net) == state


def test_a_model_may_call_feint_and_run_threads():
    net, data = toy.net().eval(), toy.samples(4)
    expected = feint.attack(net, data, THREAT, PGD(steps=2)).robust_accuracy

    def compute_logits(x):
        with seeded(), ThreadPoolExecutor(1) as pool:
            return pool.submit(net, x).result()

    assert feint.attack(compute_logits, data, THREAT, PGD(steps=2)).robust_accuracy == expected


def enter_seeded_block():
    with seeded():
        pass


def test_a_deadlock_raises(monkeypatch):
    monkeypatch.setattr(process_lock, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(process_lock, "_DEADLOCK_TIMEOUT_SECONDS", 0.05)
    with seeded(), ThreadPoolExecutor(1) as pool, pytest.raises(feint.InputError, match="deadlock"):
        pool.submit(enter_seeded_block).result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_does_not_inherit_the_lock_of_another_thread():
    child = multiprocessing.get_context("fork").Process(target=enter_seeded_block, daemon=True)
    with seeded(), ThreadPoolExecutor(1) as pool:
        pool.submit(child.start).result()
    child.join(30)
    assert child.exitcode == 0


def test_prepared_layers_are_invisible_to_other_threads():
    torch.manual_seed(0)
    net, x, layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)).eval(), torch.rand(2, 1, 4, 4), Layers()
    net[1].running_mean += 1
    expected = net[0](x)
    with layers.watching():
        net(x)

    def compute_in_other_thread(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(net[0], x).result()

    assert Layered(layers, torch.float32)(compute_in_other_thread, x).equal(expected)
    assert not any("forward" in vars(module) for module in net.modules())


@pytest.mark.parametrize("is_function", [False, True])
def test_a_recurrent_model_on_cuda_disables_only_cudnn(is_function, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    lstm, cudnn = nn.LSTM(2, 2), torch.backends.cudnn
    net = (lambda x: lstm(x)) if is_function else lstm
    with use_ieee_arithmetic():
        state = capture_state(lstm)
        with differentiable(net, torch.device("cuda")):
            net(torch.zeros(1, 2))
            assert (cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision) == (False, True, "ieee")
        assert capture_state(lstm) == state
