import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from filelock import FileLock
from PIL import Image

import feint
from feint.attacks import FGSM, PGD
from feint.evaluation.runs.examples import ExampleFile
from feint.evaluation.sharding import ShardLayout
from feint.evaluation.single import SingleAttack

THREAT = feint.Linf(toy.EPS)
FORMAT_1 = Path(__file__).parents[2] / "frozen/stored/3b59305/toy"
WITH_TOY = {**os.environ, "PYTHONPATH": str(Path(toy.__file__).parent)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same(result, expected):
    np.testing.assert_equal(vars(result.rows), vars(expected.rows))
    assert torch.equal(result.adversarial, expected.adversarial)
    assert [exhibit.row for exhibit in result.gallery] == [exhibit.row for exhibit in expected.gallery]


@pytest.fixture
def solved(monkeypatch):
    """The first sample of each shard that is solved."""
    starts, solve = [], SingleAttack.solve

    def spy(self, x, labels, targets, index, progress):
        starts.append(index[0])
        return solve(self, x, labels, targets, index, progress)

    monkeypatch.setattr(SingleAttack, "solve", spy)
    return starts


def test_a_stored_run_is_the_run_in_memory_and_loads_by_itself(tmp_path):
    job = toy.net(), toy.samples(1100), [feint.Linf(2 / 255), THREAT]
    expected = feint.evaluate(*job, effort="quick")
    stored = feint.evaluate(*job, effort="quick", out=tmp_path / "run")
    loaded = feint.load((tmp_path / "run").rename(tmp_path / "moved"))
    assert_same(loaded, expected)
    assert loaded.checks == expected.checks
    assert loaded.to_dict() == stored.to_dict() == json.loads((tmp_path / "moved/summary.json").read_text())
    assert (tmp_path / "moved/samples.csv").read_text() == expected.to_csv()
    assert loaded.summary.verdict in (tmp_path / "moved/report.html").read_text()
    loaded.adversarial.zero_()
    assert np.array_equal(np.load(tmp_path / "moved/adversarial.npy"), expected.adversarial)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_examples_keep_their_type(dtype, tmp_path):
    x, y = toy.samples()
    model, data = toy.net().to(dtype), (x.to(dtype) * 0.99, y)
    result = feint.attack(model, data, THREAT, FGSM(), out=tmp_path)
    assert result.adversarial.dtype == dtype
    assert_same(result, feint.attack(model, data, THREAT, FGSM()))
    assert feint.check(tmp_path, model, data).passed


def test_a_finished_run_is_returned_with_no_new_work(tmp_path, solved):
    first = feint.attack(toy.net(), toy.samples(), THREAT, FGSM(), out=tmp_path)
    before = contents(tmp_path)
    assert_same(feint.attack(toy.net(), toy.samples(), THREAT, FGSM(), out=tmp_path), first)
    assert solved == [0] and contents(tmp_path) == before


@pytest.mark.parametrize("syncs", range(9))
def test_a_full_disk_at_any_write_then_resuming(syncs, tmp_path, monkeypatch):
    x, y = toy.samples(1030)
    job = toy.net(), (x * 0.99, y), THREAT, PGD(steps=2)
    room, fsync = iter(range(syncs)), os.fsync

    def filling(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        with pytest.raises(feint.InputError, match=r"is full.*resumes"):
            feint.attack(*job, out=tmp_path)
    assert_same(feint.attack(*job, out=tmp_path), feint.attack(*job))
    assert (tmp_path / "summary.json").exists() and not list(tmp_path.rglob("*.partial"))


def test_ctrl_c_then_resuming_solves_only_what_is_left(tmp_path, solved):
    x, y = toy.samples(2100)
    job = toy.net(), (x * 0.99, y), THREAT, PGD(steps=2)

    def interrupt(stage, share):
        if share > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        feint.attack(*job, out=tmp_path, progress=interrupt)
    with pytest.raises(feint.InputError, match="unfinished, with 1 of 3"):
        feint.load(tmp_path)
    resumed = feint.attack(*job, out=tmp_path)
    assert len(solved) == 4 and solved[1] == solved[2] and len(set(solved)) == 3
    assert_same(resumed, feint.attack(*job))


def test_a_resumed_run_keeps_its_tuning(tmp_path, monkeypatch):
    job = toy.net(), toy.samples(), THREAT, FGSM()
    feint.attack(*job, out=tmp_path)
    (tmp_path / "shards/00000.npz").unlink()
    given, start = [], SingleAttack.__init__

    def spy(self, model, threat, attack, x, seed, tuning):
        given.append(tuning)
        start(self, model, threat, attack, x, seed, tuning)

    monkeypatch.setattr(SingleAttack, "__init__", spy)
    feint.attack(*job, out=tmp_path)
    assert given[0] and given == [json.loads((tmp_path / "run.json").read_text())["tuning"]]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_kill_9_then_resuming(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path, 1100)
    Path("doomed.py").write_text(
        "import os, toy\n"
        "def die(module, x):\n"
        "    if 'DIE' in os.environ and os.path.exists('run/shards/00000.npz'):\n"
        "        os.kill(os.getpid(), 9)\n"
        "net = toy.net()\n"
        "net.register_forward_pre_hook(die)\n"
    )
    words = ["evaluate", "doomed.py:net", "data.npz", "--eps", "4/255", "--effort", "quick", "--out", "run"]
    process = subprocess.run([sys.executable, "-m", "feint", *words], env={**WITH_TOY, "DIE": "1"})
    assert process.returncode == -signal.SIGKILL
    assert [path.name for path in Path("run/shards").iterdir()] == ["00000.npz"]
    job = "doomed.py:net", "data.npz", THREAT
    assert_same(feint.evaluate(*job, effort="quick", out="run"), feint.evaluate(*job, effort="quick"))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model": toy.net(5)}, "model"),
        ({"data": toy.samples(99)}, "data"),
        ({"threat": feint.Linf(8 / 255)}, "budget"),
        ({"threat": feint.L2(toy.EPS)}, "budget"),
        ({"attack": PGD(steps=3)}, "parameters"),
        ({"seed": 1}, "seed"),
        ({"target": 1}, "target"),
    ],
)
def test_another_run_is_refused_and_left_alone(change, name, tmp_path):
    job = {"model": toy.net(), "data": toy.samples(), "threat": THREAT, "attack": PGD(steps=2)}
    feint.attack(**job, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(feint.InputError, match=f"differs in: {name}\\."):
        feint.attack(**job | change, out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["report.html", "run.json"])
def test_other_files_are_refused_and_left_alone(name, tmp_path):
    (tmp_path / name).write_text("{}")
    for out in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(feint.InputError, match=r"other files|not feint's|is a file|cannot be written"):
            feint.attack(toy.net(), toy.samples(), THREAT, FGSM(), out=out)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_run_in_progress_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(feint.InputError, match="in progress"):
        feint.attack(toy.net(), toy.samples(), THREAT, FGSM(), out=tmp_path)
    assert not contents(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_examples_larger_than_the_memory_can_be_mapped(tmp_path):
    layout = ShardLayout(np.arange(250_000), np.arange(250_000), {0: range(249_999, 250_000)})
    file = ExampleFile(tmp_path / "adversarial.npy", layout, "float32")
    file.create((250_000, 100_000))
    file.write(0, torch.ones(1, 100_000))
    assert file.map()[-2:].sum(1).tolist() == [0, 100_000]
    file.path.unlink()


def test_newer_and_damaged_runs_are_refused(tmp_path):
    with pytest.raises(feint.InputError, match="no run in"):
        feint.load(tmp_path)
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    (run / "shards/00000.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(feint.InputError, match=r"00000\.npz is damaged"):
        feint.load(run)
    (run / "run.json").write_text('{"format": 99}')
    with pytest.raises(feint.InputError, match=r"format 99.*Upgrade"):
        feint.load(run)


@pytest.mark.parametrize(("channels", "threat"), [(1, THREAT), (3, feint.Linf(0.02)), (3, feint.L2(0.1))])
def test_pngs_fool_the_model_when_read_back(channels, threat, tmp_path):
    model = toy.net(channels=channels)
    x, y = toy.samples(model=model, channels=channels)
    result = feint.attack(model, (x, y), threat, PGD(steps=10), out=tmp_path)
    files = sorted((tmp_path / "images").glob("*.png"))
    pixels = torch.tensor(np.stack([np.atleast_3d(Image.open(file)) for file in files])).movedim(-1, 1)
    assert result.counts["broken"] > 10
    statuses = np.loadtxt(tmp_path / "images/labels.csv", str, delimiter=",", skiprows=1)[:, 2]
    assert np.array_equal(model(pixels / 255).argmax(1) == y, statuses == "unbroken")
    on_grid = feint.attack(model, (x, y), replace(threat, levels=256), PGD(steps=10))
    assert (statuses[on_grid.status == "broken"] == "broken").all()
    assert_same(result, feint.attack(model, (x, y), threat, PGD(steps=10)))
    assert threat.size(pixels.double() - (x * 255).round()).max() <= threat.eps * 255
    again = feint.attack(model, tmp_path / "images", feint.Linf(0), FGSM())
    assert again.clean_accuracy == (statuses == "unbroken").mean() and again.rows.label.tolist() == y.tolist()


def test_png_names_are_safe_and_unique(tmp_path):
    toy.write_folders(tmp_path / "data", ("a", "b"), ["=x.png", "=x.bmp", "a,b <i>.png"])
    feint.attack(toy.net(), tmp_path / "data", THREAT, FGSM(), out=tmp_path / "run")
    names = [path.name[2:] for path in (tmp_path / "run/images").glob("*.png")]
    assert len(names) == 24 and names.count("__x.png") == 2 and "_a_b__i_.png" in names


@pytest.mark.parametrize(
    ("change", "eps", "reason"),
    [
        (lambda x: x, 0.5 / 255, "under one grey level"),
        (lambda x: torch.cat([x[:-1], x[-1:] * 0.99]), toy.EPS, "8-bit grid"),
        (lambda x: x.flatten(1), toy.EPS, "not images"),
    ],
)
def test_exact_examples_only_and_why(change, eps, reason, tmp_path):
    x, y = toy.samples()
    result = feint.attack(toy.net(), (change(x), y), feint.Linf(eps), FGSM(), out=tmp_path)
    assert reason in str(result) and not (tmp_path / "images").exists()
    assert result.robust_accuracy == toy.robust(change(x), y, eps).mean()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_peak_memory_does_not_grow_with_the_samples(tmp_path):
    program = """
import re, torch, feint

class Noise(torch.utils.data.Dataset):
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, row): return torch.full((3, 64, 64), row / 7919), 0

model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 64 * 64, 2))
for count in (510, 5100):
    feint.attack(model, Noise(count), feint.Linf(0.01), feint.attacks.FGSM(), out=str(count))
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    small, large = map(int, output.stdout.split())
    shutil.rmtree(tmp_path / "5100")
    assert large < 1.2 * small
