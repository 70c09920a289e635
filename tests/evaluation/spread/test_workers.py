"""Jobs on several processes of this machine. Starting one takes seconds, so most tests share two."""

import functools
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import spreading
import torch
import toy
from spreading import Watched, assert_same
from torch import nn

import feint
from feint import attacks, tournament
from feint.cli import main
from feint.core.gallery import Exhibit, choose
from feint.core.settings import Subject
from feint.evaluation.job import Part, Showcase
from feint.evaluation.sharding import ShardLayout
from feint.evaluation.spread import crew, packing
from feint.evaluation.spread.link import Link
from feint.evaluation.spread.place import Place
from feint.evaluation.tasks.base import Task, Verdict

THREAT = feint.Linf(toy.EPS)
TWO = {"device": "cpu,cpu", "shards": 3}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")


@pytest.fixture(scope="module")
def standing(one_thread):
    crews = []
    yield crews
    for hired in crews:
        hired._agency.close()


@pytest.fixture
def shared(standing, monkeypatch):
    """Jobs take over the last one's workers, unless that ended in an error."""

    @contextmanager
    def reused(place):
        hired = standing.pop() if standing else crew.Crew(crew.Machine(place.devices), place)
        for holds in hired._holds.values():
            holds.clear()
        try:
            yield hired
        except BaseException:
            hired._agency.close()
            raise
        standing.append(hired)

    monkeypatch.setattr(crew, "open_crew", reused)
    monkeypatch.setattr("feint.tournament.calls.open_crew", reused)


def wide(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 300), nn.ReLU(), nn.Linear(300, 3))


JOBS = {
    "evaluate": lambda *job, **how: feint.evaluate(*job, [feint.Linf(0.02), feint.Linf(0.1)], effort="quick", **how),
    "defended": lambda *job, **how: feint.attack(*job, THREAT, attacks.PGD(steps=3), defenses=["bitdepth:5"], **how),
    "targeted": lambda *job, **how: feint.attack(*job, feint.L2(), attacks.FMN(steps=10), target=1, limit=40, **how),
    "rotation": lambda *job, **how: feint.evaluate(*job, feint.Rotation(20), effort="quick", limit=9, **how),
    "certify": lambda *job, **how: feint.certify(*job, THREAT, method="crown", effort="quick", **how),
    "smoothing": lambda *job, **how: feint.certify(*job, feint.L2(0.02), sigma=0.1, draws=200, **how),
    "fitted": lambda *job, **how: feint.attack(*job, feint.Linf(0.1), attacks.Universal(epochs=1), **how),
    "transfer": lambda *job, **how: feint.attack(
        *job, feint.Linf(0.1), attacks.PGD(steps=3), surrogates=[wide(), attacks.Substitute(20, 20, epochs=1)], **how
    ),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_every_job_gives_what_one_process_gives(job, shared):
    net = spreading.convolutional()
    data = toy.samples(60, net)
    result, expected = job(net, data, **TWO), job(net, data, shards=3)
    assert_same(result, expected)
    assert result.cost == expected.cost and result.settings.device == "cpu,cpu"


def test_a_random_model_draws_the_same(shared):
    job = toy.Noisy(), toy.samples(12), THREAT, attacks.PGD(steps=2)
    assert_same(feint.attack(*job, **TWO), feint.attack(*job, shards=3))


def test_workers_need_none_of_the_users_files(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("far_helper.py").write_text("import functools\n@functools.cache\ndef scale():\n    return 3\n")
    Path("model.py").write_text(
        "import dataclasses, torch, toy, typing, far_helper\n"
        "if typing.TYPE_CHECKING:\n"
        "    from torch import Tensor\n"
        "type Pair[T] = tuple[T, T]\n"
        "@dataclasses.dataclass\n"
        "class Config:\n"
        "    shift: Tensor | int = 1\n"
        "class Net(torch.nn.Module):\n"
        "    config: Config = Config()\n"
        "    def __init__(self, unused: Pair[int] = (0, 0)):\n"
        "        super().__init__()\n"
        "        self.net = torch.nn.Sequential(*toy.net(), torch.nn.Tanh())\n"
        "    def forward(self, x: Tensor, *, power: int = 1) -> Tensor:\n"
        "        return far_helper.scale() ** power * self.net(x) + self.config.shift\n"
        "net = Net()\n"
    )
    x, y = toy.samples(30)
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    np.save("guides.npy", x.flip(0).numpy())
    # The shared workers began in another folder, and with another path.
    job = "model.py:net", "data.npz", THREAT, attacks.FeatureAdversary(guides="guides.npy", steps=2)
    assert_same(feint.attack(*job, **TWO), feint.attack(*job, shards=3))


class Sums(Task):
    def read(self, rows):
        return [torch.tensor(np.loadtxt(f"{row}.txt", ndmin=1)) for row in rows]

    def borrowed(self, seed):
        return torch.no_grad()

    def judge(self, rows, inputs):
        self.cost.forward += len(rows)
        return [Verdict(float(s > 0), s <= 0, s, s > 0, (1, int(s > 0), -1)) for s in (float(x.sum()) for x in inputs)]

    def distance(self, threat, example, clean):
        return float((example - clean).abs().max())

    def search(self, ledger, tell):
        places = ledger.open()
        ledger.submit(places, [ledger.x[at] - ledger.threat.eps for at in places], "push")
        return []

    def fingerprints(self):
        return {}


def test_a_task_gets_its_samples_from_the_driver(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row in range(9):
        np.savetxt(f"{row}.txt", np.full(row + 1, row / 8))
    subject, cpu = Subject("sums", 2, True), torch.device("cpu")
    monkeypatch.setattr(
        "feint.evaluation.request.task_for",
        lambda _: Sums(subject=subject, index=np.arange(9), shard_size=9, device=cpu),
    )
    result, expected = (feint.evaluate(None, None, feint.Linf(0.5), **how) for how in (TWO, {"shards": 3}))
    assert_same(result, expected)
    assert result.cost == expected.cost and result.counts["broken"] == 4


def test_a_run_resumes_on_other_devices_of_its_type(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path)
    words = ["attack", "model.py:net", "data.npz", "--eps", "4/255", "--method", "fgsm", "--shards", "4", "--out"]
    assert main([*words, "run", "--device", "cpu"]) == main([*words, "whole", "--device", "cpu"]) == 0
    kept = Path("run/shards/00001.npz").stat().st_mtime_ns
    for number in (0, 2, 3):
        Path(f"run/shards/0000{number}.npz").unlink()
    assert main([*words, "run", "--device", "cpu,cpu"]) == 0
    assert Path("run/shards/00001.npz").stat().st_mtime_ns == kept
    assert_same(feint.load("run"), feint.load("whole"))
    assert feint.check("run", trust_code=True, device="cpu").passed and "--shards 4" in feint.load("run").command
    assert main([*words[:-2], "5", "--out", "run", "--device", "cpu"]) == 0
    assert len(list(Path("run/shards").iterdir())) == 4


def test_a_tournament_on_two_workers(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text(
        "import torch\ndef net():\n    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 2))\n"
    )
    Path("broken.py").write_text("1 / 0")
    torch.save(toy.net().state_dict(), "weights.pt")
    entries = spreading.folder_entries(tmp_path) | {
        "named": tournament.Defender("models.py:net", weights="weights.pt"),
        "broken": tournament.Defender("broken.py:net"),
        "object": tournament.Attacker("fgsm", toy.net()),
    }
    play = functools.partial(tournament.play, entries, toy.samples(12), 8 / 255)
    spreading.assert_same_standings(play(out="two", device="cpu,cpu"), play(out="one"))
    albums = [{path.name: path.read_bytes() for path in Path(out, "examples").iterdir()} for out in ("one", "two")]
    assert albums[0] == albums[1]


def find_row_in_shard(number):
    """Return a row of this one of 3 shards of 60 samples, which the workers' set-up does not use."""
    return ShardLayout.shuffle(np.arange(60), 0).replan((), 20, ramp=False).get_rows(number)[-1]


def test_a_killed_worker_loses_no_shard_and_counts_none_twice(shared, tmp_path):
    x, y = toy.samples(60)
    job = (x, y), THREAT, attacks.PGD(steps=3)
    result = feint.attack(Watched(toy.net(), tmp_path, x[25], lives=1), *job, **TWO)
    expected = feint.attack(Watched(toy.net(), tmp_path, x[25]), *job, shards=3)
    assert len(list(tmp_path.glob("*.died"))) == 1
    assert_same(result, expected)
    assert result.cost == expected.cost


@needs_proc
def test_a_shard_that_always_kills_ends_in_an_error(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(crew, "_LIVES", 2)
    x, y = toy.samples(60)
    with pytest.raises(feint.InputError, match=r"2 workers died on shard 3 of 3 \(signal: Killed"):
        feint.attack(
            Watched(toy.net(), tmp_path, x[find_row_in_shard(2)], lives=99), (x, y), THREAT, attacks.FGSM(), **TWO
        )
    assert len(list(tmp_path.glob("*.died"))) == 2 and all(map(spreading.ended, spreading.workers(tmp_path)))


@needs_proc
def test_a_killed_driver_leaves_no_worker_and_keeps_later_shards(tmp_path):
    (tmp_path / "stall").touch()
    (tmp_path / "unguarded.py").write_text(
        "import feint, toy, spreading\n"
        "x, y = toy.samples(60)\n"
        f"net = spreading.Watched(toy.net(), {str(tmp_path)!r}, x[{find_row_in_shard(0)}])\n"
        "job = net, (x, y), feint.Linf(toy.EPS), feint.attacks.FGSM()\n"
        "feint.attack(*job, device=['cpu'] * 2, shards=3, out='run')\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(toy.__file__).parent)}
    with subprocess.Popen([sys.executable, "unguarded.py"], cwd=tmp_path, env=environment) as driver:
        try:
            assert spreading.soon(lambda: driver.poll() is not None or (tmp_path / "run/shards/00002.npz").exists())
        finally:
            driver.send_signal(signal.SIGKILL)
    assert sorted(path.stem for path in (tmp_path / "run/shards").iterdir()) == ["00001", "00002"]
    workers = spreading.workers(tmp_path)
    assert len(workers) == 2 and spreading.soon(lambda: all(map(spreading.ended, workers)))
    x, y = toy.samples(60)
    job = Watched(toy.net(), tmp_path, x[find_row_in_shard(0)]), (x, y), THREAT, attacks.FGSM()
    assert_same(feint.attack(*job, shards=3, out=tmp_path / "run"), feint.attack(*job, shards=3, out=tmp_path / "new"))


def test_a_worker_that_died_while_idle_can_be_told_things():
    """The driver may hand out an errand before it hears of the death."""
    link = Link("place", {})  # a module that ends at once
    assert link.hear() == ("died", "status 0")
    link.tell("an errand")


class Scripted:
    """An agency of two workers that say what they are given to say."""

    def __init__(self, *events):
        self.events, self.told = [(0, "ready", packing.versions()), *events], []

    def hear(self):
        return self.events.pop(0)

    def tell(self, slot, message):
        self.told.append((slot, *message))


def test_a_worker_gets_the_model_once_and_errands_are_read_one_ahead():
    done = 0, "done", packing.pack(None)
    agency, read = Scripted(done, (0, "died", "x"), (0, "ready", packing.versions()), done, done, done), []
    errands = (read.append(n) or crew.Errand(n, "it", b"%d" % n, {"job": lambda: b"model"}) for n in range(4))
    ahead = [(number, len(read)) for number, _ in crew.Crew(agency, Place()).run(errands, print)]
    assert ahead == [(0, 2), (1, 3), (2, 4), (3, 4)]
    assert [(bool(needs), work) for _, needs, work, _ in agency.told] == [
        (True, b"0"), (False, b"1"), (True, b"1"), (False, b"2"), (False, b"3"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([(1, "ready", {"feint": "0", "torch": "0"})], "A worker has feint 0, and this process has"),
        ([(1, "died", "status 1")] * 3, "die as they start"),
        ([(0, "failed", (True, "No gradients."))], "^No gradients.$"),
    ],
)
def test_what_goes_wrong_on_workers_is_a_refusal(events, message):
    with pytest.raises(feint.InputError, match=message):
        list(crew.Crew(Scripted(*events), Place()).run([crew.Errand(0, "it", b"", {})], print))


def test_a_copy_that_is_another_model_is_refused(in_process):
    in_process.append(lambda job: job.model.net[1].weight.data.neg_())
    with pytest.raises(feint.InputError, match="other answers on a worker"):
        feint.attack(toy.net(), toy.samples(), THREAT, attacks.FGSM(), **TWO)


def test_the_order_of_shards_plays_no_part(in_process, tmp_path):
    job = spreading.convolutional(), toy.samples(90, spreading.convolutional()), feint.Linf(0.2), attacks.PGD(steps=3)
    for here, there in ((None, None), (tmp_path / "one", tmp_path / "two")):
        result, expected = feint.attack(*job, **TWO, out=there), feint.attack(*job, shards=3, out=here)
        assert_same(result, expected)
        assert result.cost == expected.cost and len(result.gallery) == 12


@pytest.mark.parametrize("seed", range(20))
def test_thinning_galleries_in_any_order_changes_nothing(seed):
    draw = random.Random(seed)
    classes = draw.randint(1, 20)
    galleries = [
        choose([Exhibit(20 * shard + row, draw.randrange(classes), None, None) for row in range(draw.randrange(20))])
        for shard in range(6)
    ]
    parts, showcase = [Part(None, None, 0, [], [], gallery) for gallery in galleries], Showcase()
    for shard in draw.sample(range(6), 6):
        showcase.thin(parts[shard], 20 * shard)
    merged = functools.partial(functools.reduce, lambda shown, more: choose(shown + more))
    assert merged([part.gallery for part in parts], []) == merged(galleries, [])


def test_models_that_pickle_refuses_travel_all_the_same():
    normed = nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(36, 2)))
    x, _ = toy.samples(3)
    assert torch.equal(packing.unpack(packing.pack_with_code(normed))(x), normed(x))
    with pytest.raises(feint.InputError, match=r"cannot be sent.*lock"):
        packing.pack_with_code(threading.Lock())


def test_a_model_can_arrive_on_another_type_of_device():
    model = feint.Model(toy.net(), mean=0.5, std=2).bind(toy.samples(2)[0])
    moved = packing.unpack(packing._dump(lambda: model, (), "meta"))()
    assert moved(torch.zeros(3, 1, 6, 6, device=moved.device)).is_meta and model.net[1].weight.is_cpu


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"device": "cpu,cuda"}, "of one type"),
        ({"device": "cpu,"}, "of one type"),
        ({"device": []}, "is empty"),
        ({"device": "cuda:0,cuda:99"}, "There is no device cuda:"),
        ({"shards": 0}, "from 1 up"),
    ],
)
def test_bad_places_are_refused(how, message):
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(toy.net(), toy.samples(), THREAT, **how)


def test_a_job_of_one_shard_starts_no_worker_and_says_so(monkeypatch, caplog):
    monkeypatch.delattr(crew.Crew, "hire")
    x, y = toy.samples()
    result = feint.attack(toy.net(), (x, y), THREAT, attacks.FGSM(), device="cpu,cpu")
    assert result.robust_accuracy == toy.robust(x, y, toy.EPS).mean() and "give --shards 8" in caplog.text


@needs_cuda
@pytest.mark.parametrize("as_function", [False, True])
def test_two_workers_on_one_gpu(as_function):
    net, (x, y) = toy.net().cuda(), toy.samples()
    model = (lambda x: net(x)) if as_function else net
    result = feint.evaluate(model, (x.cuda(), y), THREAT, effort="quick", device="cuda:0,cuda:0", shards=3)
    assert np.array_equal(result.rows.robust[:, 0], toy.robust(x, y, toy.EPS))
    assert np.array_equal((net(result.adversarial).argmax(1).cpu() == y), result.rows.robust[:, 0])


@needs_cuda
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
@pytest.mark.parametrize("lifted", [False, True])
def test_every_job_arrives_on_a_gpu(job, lifted, in_process, monkeypatch):
    """Also from a driver that has none, as the head of a cluster."""
    net = feint.Model(spreading.convolutional(), mean=0.1, std=0.9)
    data = toy.samples(60, net.net)
    expected, devices = job(net, data, device="cuda:0", shards=3), []
    in_process.append(lambda job: devices.append(job.model.device.type))
    monkeypatch.setattr(Place, "lifted", lifted)
    result = job(net, data, device="cuda:0,cuda:0", shards=3)
    assert devices == ["cuda"] and result.counts["error"] == 0
    assert abs(result.robust_accuracy - expected.robust_accuracy) <= 0.15
