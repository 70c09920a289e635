"""Every file that a released version stored opens with the values that this version recorded."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import toy

import feint
from frozen import jobs, snapshots

ROOT = Path(__file__).parent
STORED = ROOT / "stored"


def list_fixtures(category, include=lambda name: True):
    """The path of each fixture relative to inputs/, and its recorded values."""
    return [
        pytest.param(Path("../stored", file.parent.name, category, name), expected, id=f"{file.parent.name}-{name}")
        for file in sorted(STORED.glob(f"*/{category}.json"))
        for name, expected in json.loads(file.read_bytes()).items()
        if include(name)
    ]


def assert_contains(actual, expected, location="snapshot"):
    """Assert that `actual` has every value of `expected`. A later version may add keys."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict) and expected.keys() <= actual.keys(), location
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{location}.{key}")
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-9, abs=1e-12), location
    else:
        assert actual == expected, location


def assert_model_snapshot(actual, expected):
    """Stored values are exact. Outputs are computed again, in float32 on another processor."""
    computed = {"scores", "row_sums"} & expected.keys()
    assert_contains(actual, {key: value for key, value in expected.items() if key not in computed})
    for key in computed:
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A copy of inputs/, with a copy of the test's fixture at the same relative path as when it was written."""
    monkeypatch.chdir(shutil.copytree(ROOT / "inputs", tmp_path / "inputs"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def path(relative_path, working_directory):
    relative_path.parent.mkdir(parents=True)
    source = ROOT / "inputs" / relative_path
    (shutil.copytree if source.is_dir() else shutil.copy)(source, relative_path)
    return relative_path


def parametrize_fixtures(category, include=lambda name: True):
    return pytest.mark.parametrize(("relative_path", "expected"), list_fixtures(category, include))


def get_run_call(path):
    return jobs.list_runs(json.loads((path / "run.json").read_bytes())["format"])[path.name]


@parametrize_fixtures("runs", lambda name: name != "unfinished")
def test_run_loads(path, expected):
    assert_contains(snapshots.snapshot_run(path), expected)
    result = feint.load(path)
    assert len(result.to_csv().splitlines()) == result.samples + 1
    assert result.to_dict()["robust_accuracy"] == expected["robust_accuracy"]
    assert "Clean accuracy" in str(result) or result.measures


@parametrize_fixtures("runs", lambda name: name not in ("unfinished", "smoothing"))
def test_run_passes_check(path, expected):
    audit = feint.check(path, *get_run_call(path).args[:2])
    assert audit.passed, audit
    assert audit.robust_accuracy == pytest.approx(expected["robust_accuracy"])


@parametrize_fixtures("runs", lambda name: name == "attack")
def test_check_detects_another_model(path, expected):
    audit = feint.check(path, jobs.RESIDUAL, jobs.IMAGES)
    assert not {finding.name: finding.holds for finding in audit.findings}["Model"]


@parametrize_fixtures("runs", lambda name: name == "unfinished")
def test_unfinished_run_resumes(path, expected):
    with pytest.raises(feint.InputError, match="2 of 3 shards"):
        feint.load(path)
    first_shard = (path / "shards/00000.npz").read_bytes()
    get_run_call(path)(out=path)
    actual = snapshots.snapshot_run(path)
    assert (path / "shards/00000.npz").read_bytes() == first_shard
    assert_contains(actual, {key: expected[key] for key in ("adversarial", "counts", "robust_accuracy", "settings")})


def test_format_1_run_matches_the_closed_form():
    result = feint.load(STORED / "3b59305/toy")
    x, y = toy.samples(20)
    assert [point.accuracy for point in result.curve] == [toy.robust(x, y, k / 255).mean() for k in (2, 8)]
    assert (toy.net()(result.adversarial).argmax(1) == y).double().mean() == result.robust_accuracy
    assert result.gallery and result.checks and result.settings.model == "model.py:net"


@parametrize_fixtures("trained_models")
def test_trained_model_loads(path, expected):
    assert_model_snapshot(snapshots.snapshot_trained_model(path), expected)


@parametrize_fixtures("trained_models")
def test_training_resumes_from_the_checkpoint(path, expected):
    history = json.loads((path / "history.json").read_bytes())
    (path / "model.safetensors").unlink()
    jobs.train_model(path.name, path)
    assert_contains(json.loads((path / "history.json").read_bytes()), history)
    assert_model_snapshot(snapshots.snapshot_trained_model(path), expected)


@parametrize_fixtures("fitted_attacks")
def test_fitted_attack_loads(path, expected):
    assert_model_snapshot(snapshots.snapshot_fitted_attack(path), expected)


@parametrize_fixtures("fitted_defenses")
def test_fitted_defense_loads(path, expected):
    assert_model_snapshot(snapshots.snapshot_fitted_defense(path), expected)


@parametrize_fixtures("reprogramming")
def test_reprogramming_run_resumes_without_fitting(path, expected, monkeypatch):
    monkeypatch.setattr(feint.attacks.Reprogram, "teach", lambda *arguments: pytest.fail("It was fitted again."))
    assert_contains(snapshots.to_json(jobs.reprogram_model(path).to_dict()), expected)


@parametrize_fixtures("studies")
def test_study_directory_is_recognized(path, expected):
    assert json.loads((path / "study.json").read_bytes()) == expected
    findings = jobs.run_study(path).to_dict()
    assert_contains(findings, {key: expected[key] for key in ("samples", "clean_accuracy", "table")})


@parametrize_fixtures("tournaments")
def test_tournament_opens_without_playing(path, expected):
    standings = jobs.play_tournament(path.name, path)
    assert standings.played == 0
    assert_contains(snapshots.snapshot_standings(standings), expected)


@parametrize_fixtures("exported_entries")
def test_exported_entry_runs(path, expected):
    assert snapshots.snapshot_exported_entry(path, os.environ | {"FEINT_PYTHON": sys.executable}) == expected
