"""`timeout` and `max_queries`: what a cut run reports, and how it continues."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy

import feint
from feint.attacks import PGD, HopSkipJump
from feint.cli import main
from feint.core import limits
from feint.core.result import Cutoff

THREAT = feint.Linf(toy.EPS)
ATTACK = PGD(steps=3)


def create_counted_model(counts):
    model = toy.net()
    model.register_forward_pre_hook(lambda module, inputs: counts.append(len(inputs[0])))
    return model


def create_sorted_data(sample_count=200):
    x, y = toy.samples(sample_count)
    order = y.argsort(stable=True)
    return x[order] * 0.99, y[order]


def assert_matches_closed_form(result, x, y):
    index = result.rows.index
    assert (np.diff(index) > 0).all()
    assert np.array_equal(result.rows.label, y[index])
    assert np.array_equal(result.rows.robust[:, -1], toy.robust(x, y, toy.EPS)[index])
    assert (result.adversarial - x[index]).abs().max() <= toy.EPS + 1e-6
    assert np.array_equal(toy.net()(result.adversarial).argmax(1) == y[index], result.rows.robust[:, -1])
    assert all(torch.equal(exhibit.clean, x[index[exhibit.row]]) for exhibit in result.gallery)


@pytest.mark.parametrize("max_queries", [900, 1500])
def test_max_queries_is_never_exceeded_and_the_subset_is_complete(max_queries):
    counts, (x, y) = [], create_sorted_data(2000)
    result = feint.evaluate(create_counted_model(counts), (x, y), THREAT, effort="quick", max_queries=max_queries)
    assert max_queries / 2 < sum(counts) <= max_queries
    assert result.cutoff == Cutoff("max_queries", 2000)
    assert set(result.rows.label) == {0, 1} and result.counts["error"] == 0
    assert_matches_closed_form(result, x, y)
    assert f"{result.samples} of 2,000 samples" in str(result)
    assert result.to_dict()["cutoff"] == {"limit": "max_queries", "total_samples": 2000}


@pytest.mark.parametrize("max_queries", [1, 7, 30])
def test_a_limit_that_completes_nothing_is_an_error_and_covers_the_set_up(max_queries):
    counts = []
    with pytest.raises(feint.InputError, match=f"max_queries={max_queries} was reached.*--max-queries"):
        feint.evaluate(create_counted_model(counts), toy.samples(), THREAT, max_queries=max_queries)
    assert sum(counts) <= max_queries


def test_max_queries_counts_each_query_that_a_defense_makes():
    counts = []
    detector = feint.defenses.FeatureSqueezing().fit(toy.net(), toy.samples(200), THREAT)
    model = feint.defend(create_counted_model(counts), detector)
    result = feint.attack(model, create_sorted_data(), THREAT, ATTACK, max_queries=2000)
    assert result.cutoff and 1000 < sum(counts) <= 2000


def test_timeout_interrupts_a_shard_at_the_next_pass(monkeypatch):
    counts, (x, y) = [], create_sorted_data()
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: len(counts)))  # a second for each pass
    result = feint.attack(create_counted_model(counts), (x, y), THREAT, ATTACK, timeout=45)
    assert len(counts) == 45
    assert result.cutoff == Cutoff("timeout", 200)
    assert_matches_closed_form(result, x, y)


@pytest.mark.parametrize(
    "arguments", [{"timeout": 0}, {"timeout": float("nan")}, {"timeout": "1"}, {"max_queries": 1.5}, {"max_queries": 0}]
)
def test_invalid_limits_are_rejected(arguments):
    with pytest.raises(feint.InputError, match=f"{next(iter(arguments))} must be"):
        feint.evaluate(toy.net(), toy.samples(), THREAT, **arguments)


@pytest.mark.parametrize("last_limit", [None, 100_000])
def test_a_cut_run_loads_and_continues(last_limit, tmp_path):
    x, y = create_sorted_data()
    job, previous_index = (toy.net(), (x, y), THREAT, ATTACK), set()
    for _ in range(3):
        result = feint.attack(*job, max_queries=500, out=tmp_path)
        assert previous_index < set(result.rows.index)
        previous_index = set(result.rows.index)
        assert_matches_closed_form(feint.load(tmp_path), x, y)
        assert json.loads((tmp_path / "summary.json").read_text()) == feint.load(tmp_path).to_dict()
        assert f"{result.samples} of 200 samples" in (tmp_path / "report.html").read_text()
        assert feint.check(tmp_path, toy.net(), (x, y)).passed
    with pytest.raises(feint.InputError, match="Raise max_queries"):
        feint.attack(*job, max_queries=5, out=tmp_path)
    assert set(feint.load(tmp_path).rows.index) == previous_index
    result = feint.attack(*job, max_queries=last_limit, out=tmp_path)
    assert result.cutoff is None and result.samples == 200
    assert_matches_closed_form(result, x, y)
    assert "cut short" not in (tmp_path / "report.html").read_text()
    assert feint.check(tmp_path, toy.net(), (x, y)).passed


def test_per_sample_targets_and_names_follow_the_subset(tmp_path):
    toy.write_folders(tmp_path, ("a", "b"), [])
    job, targets = (toy.net(), tmp_path, THREAT, PGD(steps=20)), [row % 2 for row in range(24)]
    result = feint.attack(*job, target=targets, max_queries=500)
    assert result.cutoff and result.settings.target == (result.rows.index % 2).tolist()
    assert set(result.to_csv().splitlines()) < set(feint.attack(*job, target=targets).to_csv().splitlines())


def test_a_cut_run_on_text_is_checked_and_continued(tmp_path):
    counts = []

    def classify(texts):
        return torch.tensor([[0.5 + text.count("bad"), 1.0 * text.count("good")] for text in texts])

    class CountedClassifier:
        def __call__(self, texts):
            counts.append(len(texts))
            return classify(texts)

    texts = [f"film {row} is {'good' if row < 15 else 'bad'}" for row in range(30)]
    data, threat = (texts, [int(row < 15) for row in range(30)]), feint.Edits(1)
    feint.evaluate(CountedClassifier(), data, threat, effort="quick", max_queries=400)
    assert sum(counts) <= 400
    result = feint.evaluate(classify, data, threat, effort="quick", max_queries=400, out=tmp_path)
    assert result.cutoff and feint.check(tmp_path, classify, data).passed
    assert [text[:7] for text in result.adversarial] == [texts[row][:7] for row in result.rows.index]
    result = feint.evaluate(classify, data, threat, effort="quick", out=tmp_path)
    exported = [json.loads(line) for line in (tmp_path / "adversarial/texts.jsonl").read_text().splitlines()]
    assert [record["text"] for record in exported] == result.adversarial
    assert [text[:7] for text in result.adversarial] == [text[:7] for text in texts]


def test_workers_share_max_queries(tmp_path):
    x, y = create_sorted_data(1000)
    model, log_path = toy.net(), str(tmp_path / "counts")

    def log_count(module, inputs):
        with open(log_path, "a") as file:  # noqa: PTH123
            file.write(f"{len(inputs[0])}\n")

    model.register_forward_pre_hook(log_count)
    result = feint.attack(model, (x, y), THREAT, ATTACK, max_queries=2000, device="cpu,cpu")
    assert 1000 < sum(map(int, Path(log_path).read_text().split())) <= 2000
    assert result.cutoff and result.samples > 9
    assert_matches_closed_form(result, x, y)


def test_a_shard_of_one_sample_starts_from_samples_of_other_shards():
    x, y = toy.samples(10)

    def recognize(inputs):  # class 1 only near the data of that class, so noise is no starting point
        return (torch.cdist(inputs.flatten(1), x[y == 1].flatten(1)).amin(1) < 0.1).long()

    result = feint.attack(recognize, (x, y), feint.L2(), HopSkipJump(queries=60), shards=10)
    assert np.isfinite(result.rows.distance).all()


def test_gates_do_not_pass_on_a_few_samples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path, 200)
    command = ["attack", "model.py:net", "data.npz", "--method", "pgd", "--steps", "3", "--eps", "1/255"]
    assert main([*command, "--out", "whole", "--fail-under", "0.7"]) == 0
    assert main([*command, "--out", "cut", "--max-queries", "1600", "--fail-under", "0.7"]) == 1
    assert feint.load("cut").robust_accuracy >= 0.7 and "lower confidence bound" in capsys.readouterr().err
    assert main([*command, "--max-queries", "1600", "--fail-under", "0.2"]) == 0
    comparison = feint.compare("whole", "cut")
    assert comparison.samples == feint.load("cut").samples
    assert not any(change.lost or change.gained for change in comparison.changes)
    assert main(["compare", "whole", "cut", "--fail-if-worse"]) == 1


def test_an_unfinished_run_of_an_earlier_protocol_is_explained_and_unchanged(tmp_path):
    job = toy.net(), toy.samples(20), THREAT
    feint.evaluate(*job, effort="quick", shards=2, out=tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["settings"]["protocol"] = "1"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    (tmp_path / "shards/00001.npz").unlink()
    expected = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(feint.InputError, match=r"has protocol 1.*use feint"):
        feint.evaluate(*job, effort="quick", out=tmp_path)
    with pytest.raises(feint.InputError, match=r"unfinished.*has protocol 1"):
        feint.load(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == expected


def test_an_unfinished_run_of_format_3_resumes_in_its_own_layout(tmp_path):
    x, y = create_sorted_data(20)
    job = toy.net(), (x, y), THREAT, ATTACK
    feint.attack(*job, out=tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text()) | {"format": 3, "shards": 2}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    (tmp_path / "layout.npz").unlink()
    shutil.rmtree(tmp_path / "shards")
    with pytest.raises(feint.InputError, match="not random subsets"):
        feint.attack(*job, out=tmp_path, timeout=100)
    assert_matches_closed_form(feint.attack(*job, out=tmp_path), x, y)
    assert np.load(tmp_path / "shards/00001.npz")["index"].tolist() == list(range(10, 20))
