"""Stored runs that someone else wrote, edited or damaged."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy

import feint
from feint.attacks import FGSM
from feint.core import atomic

JOB = "model.py:net", "data.npz", feint.Linf(toy.EPS), FGSM()
FORMAT_3 = Path(__file__).parents[2] / "frozen/stored/ead3772/runs/shards"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    toy.write(directory, 20)
    (directory / "marker.py").write_text("open('executed', 'w').close()\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        feint.attack(*JOB, shards=2, out="run")
    return directory


@pytest.fixture(autouse=True)
def working_directory(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "copy"))


def edit_json(path, changes):
    content = json.loads(Path(path).read_bytes())
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        (content[section] if section else content)[name] = value
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize(
    "changes",
    [
        {"settings.model": "marker.py:net"},
        {"settings.model": "marker.py:net.onnx"},
        {"settings.model": "run"},
        {"settings.data": "marker.py:env", "subject.kind": "arrays"},
        {"settings.data": "gym:marker:Env-v0"},
        {"settings.defenses": ["defensegan:generator=marker.py:g,latent=16"]},
        {"settings.defenses": ["defensegan:generator='marker\\x2epy\\x3ag'"]},
        {"settings.defenses": ["Defense-GAN:generator=run"]},
    ],
)
def test_check_refuses_code_that_only_the_run_names(changes):
    edit_json("run/run.json", changes)
    with pytest.raises(feint.InputError, match=r"is code.*--trust-code"):
        feint.check("run", None if "settings.model" in changes else "model.py:net")
    assert not Path("executed").exists()


def test_check_loads_named_defenses_that_hold_no_code():
    feint.attack(*JOB, defenses=["bitdepth:5"], out="defended")
    assert feint.check("defended", "model.py:net").passed


@pytest.mark.parametrize("name", ["summary.json", "samples.csv", "report.html"])
def test_check_detects_an_edited_export(name):
    result, path = feint.load("run"), Path("run", name)
    old, new = {
        "summary.json": (f'"robust_accuracy": {result.robust_accuracy}', '"robust_accuracy": 0.99'),
        "samples.csv": (",broken,", ",unbroken,"),
        "report.html": (f"<b>{result.robust_accuracy:.1%}</b>", "<b>99.0%</b>"),
    }[name]
    path.write_text(path.read_text().replace(old, new, 1))
    (finding,) = (finding for finding in feint.check("run", "model.py:net").findings if not finding.holds)
    assert finding.name == "Exports" and name in finding.detail


@pytest.mark.parametrize(
    "changes",
    [
        {"shards": 0},
        {"shards": "2"},
        {"shards": 10**30},
        {"threats": []},
        {"threats": [{"norm": "Linf", "eps": 0.1}] * 2},
        {"threats": [7]},
        {"dtype": "float99"},
        {"dtype": "float64"},
        {"fingerprints": {}},
        {"tuning": {"batch": 0}},
        {"directory": None},
        {"notes": [1]},
        {"settings.bounds": [1]},
        {"settings.seed": "0"},
        {"settings.seed": -1},
        {"settings.limit": 0},
        {"settings.smoothing": {}},
        {"settings.defenses": "jpeg"},
        {"settings.resize": [1, 2, 3]},
        {"subject.sample_names": ["a"]},
        {"subject.kind": "scenes"},
    ],
    ids=str,
)
def test_edited_manifest_raises_input_error(changes):
    edit_json("run/run.json", changes)
    with pytest.raises(feint.InputError):
        feint.check("run", "model.py:net")


@pytest.mark.parametrize("shard_count", [2, 10**9])
def test_wrong_shard_count_never_gives_a_partial_result(shard_count):
    shutil.copytree(FORMAT_3, "old")
    edit_json("old/run.json", {"shards": shard_count})
    with pytest.raises(feint.InputError):
        feint.load("old")


@pytest.mark.parametrize(
    "damage",
    [
        lambda: Path("run/run.json").write_text("[" * 10**6),
        lambda: shutil.copy("run/shards/00000.npz", "run/shards/00001.npz"),
        lambda: np.savez("run/layout.npz", **dict(np.load("run/layout.npz")) | {"spans": [[0, 0, 10]]}),
        lambda: np.save("run/adversarial.npy", np.zeros((3, 1, 6, 6), np.float32)),
        lambda: np.save("run/adversarial.npy", np.zeros((20, 2), np.float32)),
    ],
    ids=["nested manifest", "duplicate shard", "partial layout", "too few examples", "examples of another shape"],
)
def test_damaged_file_raises_input_error(damage):
    damage()
    with pytest.raises(feint.InputError):
        feint.check("run", "model.py:net")


def test_summary_escapes_stored_strings():
    edit_json("run/run.json", {"settings.device": "cpu\x1b[31m", "subject.output": "\x1b[2J"})
    assert "\x1b" not in str(feint.load("run"))


@pytest.mark.parametrize("name", ["report.html.partial", "adversarial.npy", ".lock", "shards", "images/00.png"])
def test_symbolic_link_in_a_run_is_refused(name):
    link, outside = Path("run", name), Path("outside").absolute()
    link.rename(outside) if link.exists() else outside.write_text("user data")
    link.symlink_to(outside)
    Path("run/shards/00001.npz").unlink()
    modified_time = outside.stat().st_mtime_ns
    with pytest.raises(feint.InputError, match="symbolic link"):
        feint.attack(*JOB, shards=2, out="run")
    assert outside.stat().st_mtime_ns == modified_time


def test_atomic_write_replaces_symbolic_links():
    Path("outside").write_text("user data")
    for name in ("file", "file.partial"):
        Path(name).symlink_to("outside")
    atomic.write_text(Path("file"), "new")
    assert (Path("outside").read_text(), Path("file").read_text()) == ("user data", "new")
