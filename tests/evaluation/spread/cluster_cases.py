"""Jobs on a real Ray cluster. test_cluster.py runs these, in a network namespace of their own."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import sealed_ray
import spreading
import toy

import feint
from feint import attacks, tournament
from feint.cli import main

THREAT = feint.Linf(toy.EPS)


@pytest.fixture(scope="module", autouse=True)
def sealed():
    sealed_ray.loopback()


@pytest.fixture(scope="module")
def address(sealed):
    with sealed_ray.cluster(cpus=2) as address:
        yield address


def test_an_unreachable_cluster_is_a_clear_error(capsys):
    assert main(["evaluate", "unread.py:net", "unread.npz", "--eps", "0.1", "--ray", "127.0.0.1:9"]) == 2
    assert capsys.readouterr().err.startswith("feint: No Ray cluster answers at 127.0.0.1:9 (")


@pytest.mark.parametrize("token", [None, "0" * 64])
def test_a_driver_without_the_token_is_told_how_to_get_it(token, address, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token) if token else monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert main(["evaluate", "unread.py:net", "unread.npz", "--eps", "0.1", "--ray", address]) == 2
    cause, remedy = capfd.readouterr().err.splitlines()
    assert cause.startswith("feint: The Ray cluster at") and "ray get-auth-token" in remedy


def test_a_run_equals_a_local_one_though_an_actor_is_killed_and_the_files_are_gone(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("parent").touch()
    x, y = toy.samples(60, spreading.convolutional())
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    Path("model.py").write_text(
        "import spreading, toy\n"
        f"net = spreading.Watched(spreading.convolutional(), {str(tmp_path)!r}, toy.samples(60)[0][45], lives=1)\n"
    )
    job = partial(feint.evaluate, "model.py:net", "data.npz", feint.Linf(0.05), effort="quick", device="cpu", shards=3)
    expected = job(out="here")
    Path(".ray").mkdir()  # the token is where the manual says to save it
    Path(".ray/auth_token").write_text(os.environ["RAY_AUTH_TOKEN"] + "\n")
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path))
    result = job(out="there", ray=address, progress=lambda *_: Path("model.py").unlink(missing_ok=True))
    assert len(list(tmp_path.glob("*.died"))) == 1
    spreading.assert_same(result, expected)
    assert result.cost == expected.cost
    assert spreading.soon(lambda: all(map(spreading.ended, spreading.workers(tmp_path))))


def test_ctrl_c_leaves_no_worker(address, tmp_path):
    def interrupt(stage, share):
        if spreading.workers(tmp_path):
            raise KeyboardInterrupt

    model = spreading.Watched(toy.net(), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        feint.attack(model, toy.samples(), THREAT, attacks.FGSM(), device="cpu", ray=address, progress=interrupt)
    assert spreading.soon(lambda: all(map(spreading.ended, spreading.workers(tmp_path))))


def test_a_cluster_without_the_device_is_a_clear_error(address):
    with pytest.raises(feint.InputError, match="cluster has no GPU"):
        feint.attack(toy.net(), toy.samples(), THREAT, attacks.FGSM(), device="cuda", ray=address)


def test_a_tournament(address, tmp_path):
    play = partial(tournament.play, spreading.folder_entries(tmp_path), toy.samples(12), 8 / 255)
    spreading.assert_same_standings(play(out=tmp_path / "there", ray=address), play(out=tmp_path / "here"))
