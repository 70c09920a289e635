import shutil

import numpy as np
import pytest
import torch
import toy

import feint
from feint.attacks import FGSM, PGD
from feint.core.run import Run

THREAT = feint.Linf(8 / 255)


def failed(audit):
    return [finding.name for finding in audit.findings if not finding.holds]


def test_a_run_holds_up_from_another_directory_with_no_attack_code(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    toy.write(tmp_path / "project")
    threats = [feint.Linf(2 / 255), THREAT]
    result = feint.evaluate("model.py:net", "data.npz", threats, effort="quick", limit=60, out="runs/a")
    monkeypatch.chdir(tmp_path)
    shutil.move("project", "moved")
    monkeypatch.delattr(Run, "__init__")
    audit = feint.check("moved/runs/a", trust_code=True)
    assert audit.passed and len(audit.findings) == 7
    assert (audit.clean_accuracy, audit.robust_accuracy) == (result.clean_accuracy, result.robust_accuracy)


@pytest.mark.parametrize(
    ("tamper", "names"),
    [
        (lambda example, clean: clean, ["Robust accuracy, Linf 8/255"]),
        (lambda example, clean: 2 * example - clean, ["Examples"]),
        (lambda example, clean: example + 0.04 * (example - clean), ["Examples"]),
    ],
    ids=["harmless", "over the budget", "off the grid"],
)
def test_one_changed_example_is_found(tamper, names, tmp_path):
    x, y = data = toy.samples()
    row = np.flatnonzero(feint.attack(toy.net(), data, THREAT, FGSM(), out=tmp_path).status == "broken")[0]
    examples = np.load(tmp_path / "adversarial.npy")
    examples[row] = tamper(examples[row], x[row].numpy())
    np.save(tmp_path / "adversarial.npy", examples)
    audit = feint.check(tmp_path, toy.net(), (x, y))
    assert failed(audit) == names and f"1 sample, from row {row}" in str(audit)


def test_another_model_or_data_is_found(tmp_path):
    feint.attack(toy.net(), toy.samples(), THREAT, FGSM(), out=tmp_path)
    assert failed(feint.check(tmp_path, toy.net(5), toy.samples()))[:2] == ["Model", "Clean accuracy"]
    assert failed(feint.check(tmp_path, toy.net(), toy.samples(50))) == ["Data"]
    with pytest.raises(feint.InputError, match="came from Python"):
        feint.check(tmp_path)


def test_targets_and_errors(tmp_path):
    x, y = toy.samples()
    x[3, 0, 0, 0] = 1
    result = feint.attack(toy.Faulty(), (x, y), THREAT, FGSM(), target=1, out=tmp_path)
    audit = feint.check(tmp_path, toy.Faulty(), (x, y))
    assert audit.passed and audit.robust_accuracy == result.robust_accuracy
    assert audit.findings[-1].detail.startswith(f"{result.success_rate:.1%}")


def test_a_random_model_scores_within_its_interval(tmp_path):
    result = feint.attack(toy.Noisy(), toy.samples(), THREAT, PGD(steps=3), out=tmp_path)
    audit = feint.check(tmp_path, toy.Noisy(), toy.samples())
    assert audit.passed and "fresh draws" in str(audit)
    assert audit.robust_accuracy == pytest.approx(result.robust_accuracy, abs=0.03)


def test_onnx_goes_through_onnxruntime(tmp_path, monkeypatch):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> net (float[N, 1, 6, 6] x) => (float[N, 2] y)'
        "{ flat = Flatten(x) y = Gemm<transB = 1>(flat, weight, bias) }"
    )
    for name, tensor in toy.net()[1].state_dict().items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    onnx.save(graph, tmp_path / "net.onnx")
    x, y = toy.samples()
    feint.attack(tmp_path / "net.onnx", (x, y), THREAT, FGSM(), out=tmp_path / "run")
    rows, run = [], runtime.InferenceSession.run

    def counting(session, names, feed):
        rows.append(len(feed.get("x", ())))
        return run(session, names, feed)

    monkeypatch.setattr(runtime.InferenceSession, "run", counting)
    audit = feint.check(tmp_path / "run", data=(x, y))
    assert audit.passed and audit.robust_accuracy == toy.robust(x, y, THREAT.eps).mean()
    assert sum(rows) >= 200


def test_compare_pairs_the_samples(tmp_path):
    # The clean inputs agree in their first two pixels, so only an attack shows the new model's weak spot.
    x, y = toy.samples()
    x[:, 0, 0, 1] = x[:, 0, 0, 0]
    weaker = toy.net()
    with torch.no_grad():
        weaker[1].weight[0, :2] += torch.tensor([20, -20])
    for name, model in (("old", toy.net()), ("new", weaker)):
        feint.attack(model, (x, y), THREAT, FGSM(), out=tmp_path / name)
    old, new = toy.robust(x, y, THREAT.eps), toy.robust(x, y, THREAT.eps, weaker)
    comparison = feint.compare(tmp_path / "old", tmp_path / "new")
    assert comparison.changes[-1].lost == np.flatnonzero(old & ~new).tolist()
    assert comparison.changes[-1].gained == np.flatnonzero(new & ~old).tolist()
    assert comparison.worse and str(comparison).startswith("The new model is less robust")
    assert feint.compare(tmp_path / "new", tmp_path / "old").better
    same = feint.compare(tmp_path / "old", tmp_path / "old")
    assert not same.worse and not same.better and same.changes[-1].p_value == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"limit": 50}, "different samples"),
        ({"threat": feint.Linf(4 / 255)}, "Linf 8/255 and Linf 4/255"),
        ({"target": 1}, "different targets"),
    ],
)
def test_compare_refuses_unlike_runs(change, message, tmp_path):
    job = {"model": toy.net(), "data": toy.samples(), "threat": THREAT, "attack": FGSM()}
    feint.attack(**job, out=tmp_path / "old")
    feint.attack(**job | change, out=tmp_path / "new")
    with pytest.raises(feint.InputError, match=message):
        feint.compare(tmp_path / "old", tmp_path / "new")


def test_with_no_budget_the_distances_are_checked(tmp_path):
    x, y = toy.samples(20)
    result = feint.attack(toy.net(), (x, y), feint.L2(), feint.attacks.FMN(steps=20), out=tmp_path)
    assert feint.check(tmp_path, toy.net(), (x, y)).passed
    row, examples = np.flatnonzero(result.status == "broken")[0], np.load(tmp_path / "adversarial.npy")
    examples[row] = (2 * examples[row] - x[row].numpy()).clip(0, 1)
    np.save(tmp_path / "adversarial.npy", examples)
    assert failed(feint.check(tmp_path, toy.net(), (x, y))) == ["Distances"]


def test_compare_sees_a_loss_at_a_smaller_budget(tmp_path):
    x, y = toy.samples()
    x[:, 0, 0, 1] = x[:, 0, 0, 0]
    weaker = toy.net()
    with torch.no_grad():
        weaker[1].weight[0, :2] += torch.tensor([20, -20])
    for name, model in (("old", toy.net()), ("new", weaker)):
        feint.evaluate(model, (x, y), [THREAT, feint.Linf(0.5)], effort="quick", out=tmp_path / name)
    comparison = feint.compare(tmp_path / "old", tmp_path / "new")
    assert comparison.changes[-1][1:3] == (0, 0) and comparison.worse and not comparison.better
    assert feint.compare(tmp_path / "new", tmp_path / "old").better


def test_compare_takes_a_union_in_any_order_and_says_what_one_model_hid(tmp_path):
    net, balls = toy.net(), [THREAT, feint.L2(0.1)]
    feint.evaluate(net, toy.samples(8), feint.Union(*balls), effort="quick", out=tmp_path / "old")
    hiding = torch.nn.Sequential(net, torch.nn.Softmax(1))
    new = feint.evaluate(hiding, toy.samples(8), feint.Union(*balls[::-1]), effort="quick", out=tmp_path / "new")
    assert new.notes and feint.compare(tmp_path / "old", tmp_path / "new").notes == [
        f"The new run: {note}" for note in new.notes
    ]


def test_a_random_model_with_a_target_is_scored_as_in_the_run(tmp_path):
    model = toy.Noisy()
    model.net = toy.net(classes=8)
    data = toy.samples(300, model.net)
    result = feint.attack(model, data, THREAT, PGD(steps=3), target=1, out=tmp_path)
    audit = feint.check(tmp_path, model, data)
    assert audit.passed and audit.robust_accuracy == pytest.approx(result.robust_accuracy, abs=0.015)
