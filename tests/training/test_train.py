"""`feint.train` and `feint train`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import toy
from safetensors.torch import load_file
from torch import nn

import feint
from feint import demo, training
from feint.cli import main
from feint.training.folder import Folder
from feint.training.history import Epoch, History
from feint.training.material import size_of
from feint.training.recipe import Recipe, Size

THREAT = feint.Linf(0.05)
SCRIPT = """
import os, signal
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, x):
        return self.body(x)

if "DIE" in os.environ:  # while the second checkpoint is half written
    synced = os.fsync
    def die(file):
        if os.path.exists("killed/checkpoint.safetensors.partial") and os.path.exists("killed/history.json"):
            os.kill(os.getpid(), signal.SIGKILL)
        synced(file)
    os.fsync = die
"""
COMMAND = ["train", "net.py:Net", "table.npz", "--eps", "0.05", "--epochs", "3", "--steps", "2", "--validation", "9"]


def table(count=200):
    x = torch.rand(count, 6, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0] > 0.5).long()


def small(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *extra, nn.ReLU(), nn.Linear(16, 2))


def train(net, method="fast", **options):
    return feint.train(net, table(), THREAT, method, **{"epochs": 3, "validation": 8, **options})


def same(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(SCRIPT)
    np.savez(tmp_path / "table.npz", **dict(zip("xy", table(), strict=True)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_training_makes_digits_robust():
    x, y = demo.digits("train")
    x, figures = nn.functional.avg_pool2d(x, 2), {}
    for method in ("plain", "pgd"):
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)
        net, state = nn.Sequential(*layers), torch.get_rng_state()
        chosen = training.by_name(method, {"steps": 2} if method == "pgd" else {})
        trained = feint.train(net, (x, y), feint.Linf(0.15), chosen, epochs=2, rate=0.01, validation=100)
        assert trained.net is net and not net.training and torch.get_rng_state().equal(state)
        assert trained.result.clean_accuracy > 0.85
        figures[method] = trained.result.robust_accuracy
    assert figures["pgd"] > figures["plain"] + 0.25


def test_the_weight_of_trades_trades_clean_for_robust():
    # The first feature is sturdy and sometimes wrong; the second is always right, and within the budget.
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(2, (600,), generator=generator)
    x = torch.stack([(y ^ (torch.rand(600, generator=generator) < 0.15)).float(), 0.42 + 0.16 * y], 1)
    results = []
    for beta in (0, 10):
        torch.manual_seed(0)
        method, options = training.TRADES(beta=beta, steps=2), {"rate": 0.1, "batch": 16, "validation": 100}
        results.append(
            feint.train(
                nn.Linear(2, 2), (x, y), feint.Linf(0.1), method, epochs=2, mean=0.5, std=0.2, **options
            ).history[-1]
        )
    low, high = results
    assert low.clean_accuracy > high.clean_accuracy + 0.05 and high.robust_accuracy > low.robust_accuracy + 0.2


def test_a_collapse_is_caught_and_the_best_epoch_kept(tmp_path):
    @dataclass(eq=False)
    class Brittle(training.Fast):
        """Ends on the feature that is within the budget, as a model that has overfitted does."""

        def kept(self, net):
            self.calls = getattr(self, "calls", 0) + 1
            layer = nn.Linear(2, 2, bias=False).requires_grad_(False)
            layer.weight.copy_(torch.tensor([[-1.0, 0], [1, 0]]).roll(int(self.calls > 2), 1))
            return layer

    y = torch.arange(100) % 2
    x = torch.stack([2.0 * y - 1, 0.02 * y - 0.01], 1)
    net = nn.Linear(2, 2, bias=False)
    trained = feint.train(net, (x, y), THREAT, Brittle(), epochs=3, bounds=(-1, 1), out=tmp_path)
    assert [epoch.robust_accuracy for epoch in trained.history] == [1, 1, 0]
    assert trained.best_epoch == 2 and trained.result.robust_accuracy == 1
    assert trained.notes[0].startswith("Catastrophic overfitting")
    assert same(load_file(tmp_path / "model.safetensors"), net.state_dict())


def test_clean_accuracy_decides_where_no_epoch_is_robust():
    epochs = [Epoch(1, 1, 0.7, 0.04, True), Epoch(2, 1, 0.9, 0.01, True), Epoch(3, 1, 0.99, 0.5, False)]
    assert History(0.1, epochs).best.epoch == 2 and History(0, epochs).best.epoch == 1


def test_certificates_decide_for_a_method_that_trains_for_them():
    epochs = [Epoch(1, 1, 0.9, 0.7, True, 0.6), Epoch(2, 1, 0.9, 0.8, True, 0.5)]
    assert History(0, epochs).best.epoch == 1


def test_the_users_settings_beat_the_methods_which_beat_the_usual_ones():
    light, heavy = Size(10**5, 10**5), Size(12 * 10**5, 10**7)
    assert [Recipe().filled(60_000, (1, 28, 28), size, {}).epochs for size in (light, heavy)] == [20, 10]
    recipe = Recipe(decay=0).filled(60_000, (1, 28, 28), heavy, {"length": 3, "decay": 0.2, "warm_up": 0.5})
    assert (recipe.epochs, recipe.decay, recipe.warm_up, recipe.rate) == (30, 0, 0.5, 0.0015)
    x = torch.rand(1, 1, 28, 28)
    assert size_of(feint.Model(demo.network()).bind(x), x).multiplications == 3136 * 16 + 1568 * 256 + 96 * 1578


def test_validation_and_test_data_are_never_trained_on():
    seen = []

    @dataclass(eq=False)
    class Watch(training.Method):
        def transform(self, batch):
            seen.append(batch.x)
            return batch

    x, y = table()
    trained = feint.train(
        small(), {"x_test": x[:50], "y_test": y[:50], "x_train": x[50:], "y_train": y[50:]}, method=Watch(), epochs=2
    )
    rows = torch.cat(seen).unique(dim=0)
    assert len(rows) == 135 and trained.result.samples == 15 and torch.cdist(rows, x[:50]).min() > 0.01


@pytest.mark.parametrize(
    "method", ["fast+weightaveraging", "distillation", "ensembleadversarial", "ensemble", "mtlibp"]
)
def test_a_layer_that_computes_its_weight_can_be_trained(method):
    net = small()
    first = nn.utils.spectral_norm(net[0]).weight_orig.clone()
    trained = train(net, method, epochs=1, warm_up=0)
    assert not next(p for name, p in trained.net.named_parameters() if name.endswith("weight_orig")).equal(first)


def test_the_figures_of_a_model_in_half_precision_are_its_own():
    @dataclass(eq=False)
    class Fine(training.Method):
        """Ends on a lead that half precision rounds away."""

        def kept(self, net):
            net.load_state_dict({"weight": torch.zeros(2, 6), "bias": torch.tensor([1, 1.0001])})
            return net

    x, net = table()[0], nn.Linear(6, 2).half()
    trained = feint.train(net, (x, torch.ones(200).long()), THREAT, Fine(), epochs=1, validation=4)
    assert trained.net is net and net(x.half()).argmax(1).sum() == 0 == trained.result.robust_accuracy


def test_with_no_budget_nothing_is_called_robust(capsys):
    trained = feint.train(small(), table(), method="plain", epochs=1, progress=True)
    assert "say nothing of robustness" in trained.notes[0]
    assert re.search(r"Epoch 1 of 1: loss \S+ validation \S+ clean$", capsys.readouterr().err, re.MULTILINE)


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path):
    def stop(stage, share):
        if share > 0.8:
            raise KeyboardInterrupt

    whole, net = (small(nn.BatchNorm1d(16), nn.Dropout()) for _ in range(2))
    start = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    train(whole, "fast+weightaveraging", out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(net, "fast+weightaveraging", out=tmp_path / "cut", progress=stop)
    assert same(net.state_dict(), start)
    train(net, "fast+weightaveraging", out=tmp_path / "cut")
    assert same(*(load_file(tmp_path / name / "checkpoint.safetensors") for name in ("whole", "cut")))
    assert same(net.state_dict(), whole.state_dict())


def test_a_killed_command_resumes_to_the_same_files(project, capsys):
    killed = subprocess.run([sys.executable, "-m", "feint", *COMMAND, "--out", "killed"], env=os.environ | {"DIE": "1"})
    assert killed.returncode == -signal.SIGKILL
    assert main([*COMMAND, "--out", "killed"]) == 0
    assert "Resuming after epoch 1" in capsys.readouterr().err
    assert main([*COMMAND, "--out", "whole", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["samples"] == 9 and len(figures["history"]) == 3 and "certified_accuracy" in figures
    for name in ("model.safetensors", "checkpoint.safetensors", "history.json"):
        assert (project / "killed" / name).read_bytes() == (project / "whole" / name).read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_train_as_one_does(project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "static"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(port), "--local-addr", "127.0.0.1", "-m", "feint"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*COMMAND, "--device", "cpu", "--json", "--out"]
    done = subprocess.run([*launcher, *command, "two"], env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["history"]) == 3
    assert main([*command, "one"]) == 0
    one, two = (load_file(project / name / "checkpoint.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(*({k: v for k, v in run.items() if k.startswith("model")} for run in (one, two)))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x * torch.nan, r"loss became nan in step 1 of epoch 2: the layer '1' \(Fuse\)"),
        (lambda x: x + (0 * x).sqrt(), "gradient of 0.bias"),
    ],
)
def test_nan_stops_the_run_and_the_checkpoint_stays(spoil, words, tmp_path):
    class Fuse(nn.Module):
        def forward(self, x):
            return spoil(x) if self.training and (tmp_path / "history.json").exists() else x

    with pytest.raises(feint.InputError, match=f"(?s){words}.*checkpoint of epoch 1 stays"):
        train(small(Fuse()), out=tmp_path)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint.safetensors").values())
    small(Fuse()).load_state_dict(load_file(tmp_path / "model.safetensors"))


def test_a_run_that_never_began_gives_way_to_its_correction(tmp_path):
    with pytest.raises(feint.InputError, match="not L0"):
        feint.train(small(nn.Tanh()), table(), feint.L0(2), out=tmp_path)
    trained, x = train(small(), epochs=1, out=tmp_path), table()[0]
    assert feint.io.load_model(tmp_path).net(x).equal(trained.net(x))


def test_the_folder_knows_which_answer_is_a_rejection(tmp_path):
    train(feint.Model(nn.Linear(6, 3), reject=True), epochs=1, out=tmp_path)
    again = feint.io.load_model(tmp_path).bind(table()[0])
    assert (again.classes, again.reject) == (2, 2)


def test_a_folder_of_another_run_is_left_alone(tmp_path):
    train(small(), epochs=1, out=tmp_path)
    before, (x, y) = {file: file.read_bytes() for file in tmp_path.iterdir()}, table()
    others = {
        "epochs 1, not 2": lambda: train(small(), epochs=2, out=tmp_path),
        "method fast, not pgd": lambda: train(small(), "pgd", epochs=1, out=tmp_path),
        "another model": lambda: train(small(nn.Tanh()), epochs=1, out=tmp_path),
        "other data": lambda: feint.train(small(), (x, 1 - y), THREAT, "fast", epochs=1, validation=8, out=tmp_path),
        "other files": lambda: train(small(), out=tmp_path.parent),
    }
    for words, act in others.items():
        with pytest.raises(feint.InputError, match=words):
            act()
    with Folder(tmp_path).claimed(), pytest.raises(feint.InputError, match="in progress"):
        train(small(), epochs=1, out=tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: feint.train(small(), table()), "needs a budget"),
        (lambda: feint.train(small(), table(), feint.Linf(8)), "8/255"),
        (lambda: feint.train(small(), table()[0], THREAT), "needs labels"),
        (lambda: feint.train(lambda x: x, table(), THREAT), "with parameters"),
        (lambda: train(small(), epochs=0), "epochs must be"),
        (lambda: train(small(), validation=200), "too few"),
        (lambda: train(small(), augment="flip"), "Only images"),
        (lambda: train(small(), test="nowhere.npz"), "no file"),
        (lambda: train(small(), test=table(), limit=50), "test data is the training data"),
        (lambda: train(small(), "boxcrops"), "--boxes"),
        (lambda: feint.train(small(), table(), feint.Union(THREAT, feint.L2(0.1))), "choose severalthreats"),
    ],
)
def test_refusals(act, words):
    with pytest.raises(feint.InputError, match=words):
        act()


def test_test_folders_are_numbered_as_the_training_folders_are(tmp_path):
    for part in ("train", "test"):
        toy.write_folders(tmp_path / part, ("zebra", "ant"), [])
    (tmp_path / "train/classes.txt").write_text("zebra\nant\n")
    min((tmp_path / "test/ant").iterdir()).unlink()
    trained = feint.train(toy.net(), tmp_path / "train", method="plain", epochs=1, rate=1e-6, test=tmp_path / "test")
    assert trained.result.clean_accuracy == 1
