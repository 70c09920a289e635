"""What every method must do, in the user's loop and in `feint.train`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import feint
from feint import training
from feint.core.errors import InputError
from feint.training import methods

NAMES = [name for name, kind in training.METHODS.items() if kind.__module__.startswith(methods.__name__)]
COMBINATIONS = {
    "ensembleadversarial+growing+weightaveraging+boxcrops+mixup+stability+filterencoding": {"gated": True},
    "distillation+pruning+vectorquantised+gaussiannoise+weightdecay+jacobian": {"order": 2},
    "curriculum+logitpairing+awp+adp+hiddenlayers": {"steps": 2},
    "severalthreats+gradientdiversity+binarised+margin": {"steps": 1, "mode": "average", "count": 2},
    "trades+ensemble+inputgradient+awp": {"steps": 1, "bagging": True, "noise": 0.1},
}
PAGE = Path(__file__).parents[3] / "docs" / "training-methods.md"
BOXES = torch.tensor([[2.0, 2, 12, 12]]).expand(72, 4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["autocast", "double"])
def test_a_step_in_the_users_loop_reaches_every_parameter(cnn, digits, name, dtype):
    x, y = (part[:16] for part in digits[0])
    kind, net = training.METHODS[name], cnn(nn.BatchNorm2d)
    x, net = (x.double(), net.double()) if dtype == torch.float64 else (x, net)
    settings = {"threat": feint.Linf(0.1)} if issubclass(kind, training.Budgeted) else {}
    method = kind(**settings, **({"models": [net]} if name == "ensembleadversarial" else {}))
    net = method.build(net, x)
    with torch.inference_mode():  # as Lightning validates before it trains
        assert method(net.eval(), x.clone(), y.clone(), boxes=BOXES[:16]).isfinite()
    net.train()
    assert all(p.flatten(1).any(1).all() for p in net.parameters() if p.ndim > 1)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        loss = method(net, x, y, boxes=BOXES[:16])
    loss.backward()
    assert all(p.grad.isfinite().all() and (p.ndim == 1 or p.grad.any()) for p in net.parameters())
    assert all(module.training and not module._forward_hooks for module in net.modules())


@pytest.mark.parametrize("names", COMBINATIONS)
def test_a_run_resumes_to_the_same_weights_and_loads_again(cnn, digits, tmp_path, names):
    def run(out, progress=False):
        torch.manual_seed(0)
        method, boxes = training.by_name(names, COMBINATIONS[names]), BOXES if "box" in names else None
        options = {"epochs": 2, "batch": 22, "validation": 6, "out": tmp_path / out, "progress": progress}
        return feint.train(cnn(nn.BatchNorm2d), (x, y), feint.Linf(0.5), method, boxes=boxes, **options)

    def interrupt(stage, share):
        if stage.startswith("Epoch 2"):
            raise KeyboardInterrupt

    x, y = (part[:72] for part in digits[0])
    whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("cut", interrupt)
    assert run("cut").history == whole.history
    weights = [load_file(tmp_path / out / "model.safetensors") for out in ("whole", "cut")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert torch.equal(feint.io.load_model(tmp_path / "cut").net.eval()(x), whole.net(x))


def test_the_combinations_and_the_manual_cover_every_method():
    assert set(NAMES) <= set("+".join(COMBINATIONS).split("+"))
    assert [name for name in NAMES if f"`{training.METHODS[name].__name__}`" not in PAGE.read_text("utf-8")] == []


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("severalthreats", "mode", "mean"),
        ("jacobian", "order", 3),
        ("ensemble", "count", 1),
        ("ensemble", "bagging", "perhaps"),
        ("pruning", "fraction", 1.5),
        ("distillation", "temperature", 0),
    ],
)
def test_bad_settings_are_refused(name, setting, value):
    with pytest.raises(InputError, match=f"{setting} must be"):
        training.by_name(name, {setting: value})
