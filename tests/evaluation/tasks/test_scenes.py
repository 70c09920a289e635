"""Detectors and segmenters whose answers are known: see `toy_scenes`."""

import json

import cloudpickle
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.ops import nms
from toy_scenes import Cells, Colours, scenes, write_coco

import feint
from feint.attacks import APGD, BIM, DAG, FGSM, PGD, Houdini, Square
from feint.core import hardware
from feint.core.errors import InputError
from feint.evaluation.runs.audit import check
from feint.twin.layered import Layered, Layers
from feint.twin.suppressed import Suppressed

IMAGES, TARGETS, MASKS = scenes()
EPS = feint.Linf(8 / 255)
ONE_STEP = BIM(steps=1, step_size=8 / 255)


def figures(result):
    return [(measure.clean, *measure.attacked) for measure in result.measures.values()]


def quick(model, data, threat=EPS, **options):
    return feint.evaluate(model, data, threat, effort="quick", **options)


class Behind(nn.Module):
    def __init__(self, net, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.net, self.before, self.after = net, before, after

    def forward(self, x):
        if isinstance(self.net, Cells):
            return self.after(self.net([self.before(image) for image in x]))
        return self.after(self.net(self.before(x))["out"])


def test_a_detector_loses_exactly_the_objects_within_reach():
    result = quick(Cells(), (IMAGES, TARGETS), [feint.Linf(steps / 255) for steps in (0, 4, 5, 9)])
    assert result.rows.robust.tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]
    assert result.status.tolist() == ["broken", "broken", "unbroken"]
    # Of each class's two objects none, one or both are left, and 51 of COCO's 101 recalls are within a half.
    assert figures(result)[0] == pytest.approx((1, 1, 1, (1 + 2 * 51 / 101) / 3, 2 * 51 / 101 / 3))


@pytest.mark.parametrize("attack", [None, DAG(steps=4), Houdini(steps=4), PGD(steps=8), APGD(steps=5), FGSM()])
@pytest.mark.parametrize(("model", "truth", "left"), [(Cells(), TARGETS, 0), (Colours(), MASKS, 160 / 192 / 3)])
def test_every_attack_reaches_the_optimum_within_the_budget(attack, model, truth, left):
    data = IMAGES[:2], truth[:2]
    result = feint.evaluate(model, data, EPS) if attack is None else feint.attack(model, data, EPS, attack)
    assert result.rows.robust[:, 0] == pytest.approx([left, 1])
    for example, image in zip(result.adversarial, IMAGES, strict=False):
        assert (example * 255 - (example * 255).round()).abs().max() < 1e-4
        assert ((example * 255).round() - image).abs().max() <= 8


@pytest.mark.parametrize("threat", [feint.L2(0.15), feint.L1(0.8), feint.L0(16)])
def test_other_norms(threat):
    result = quick(Cells(), (IMAGES[:1], TARGETS[:1]), threat)
    assert result.status.tolist() == ["broken"]
    assert threat.size(result.adversarial[0][None] - IMAGES[0] / 255) <= threat.eps + 1e-6


def test_a_budget_under_one_level_leaves_the_grid(tmp_path):
    images, targets, _ = scenes([128])
    result = quick(Cells(), (images, targets), feint.Linf(0.75 / 255), out=tmp_path / "run")
    assert result.status.tolist() == ["broken"]
    assert np.array_equal(np.load(tmp_path / "run/adversarial/0.npy"), result.adversarial[0])


@pytest.mark.parametrize(
    "model",
    [
        Behind(Colours(), after=lambda y: 1000 * y - 100),
        Behind(Colours(), after=lambda y: y.softmax(1)),
        Behind(Colours(), after=lambda y: (y, None)),
        Behind(Colours(), before=lambda x: (255 * x).round() / 255),
        Behind(Colours(), before=torch.no_grad()(lambda x: x * 1)),
        Behind(Colours(), before=lambda x: x.double()).double(),
        feint.Model(Behind(Colours(), before=lambda x: x / 2 + 0.5), mean=0.5, std=0.5),
        lambda x: torch.cat([torch.full_like(x[:, :1], 0.5), x], 1),
    ],
)
def test_a_segmenter_cannot_hide_behind_its_form(model):
    expected = figures(feint.attack(Colours(), (IMAGES, MASKS), EPS, ONE_STEP))
    assert figures(quick(model, (IMAGES, MASKS))) == expected


@pytest.mark.parametrize("squash", [lambda y: y, torch.sigmoid])
def test_one_channel_is_two_classes(squash):
    masks = [mask > 0 for mask in MASKS]
    result = quick(lambda x: squash(20 * x.amax(1, keepdim=True) - 10), (IMAGES, masks))
    assert figures(result)[1] == pytest.approx((1, 1 - 32 / sum(mask.numel() for mask in masks)))


def test_a_detector_that_rounds_is_broken_as_often():
    model = Behind(Cells(), before=lambda x: (255 * x).round() / 255)
    assert quick(model, (IMAGES, TARGETS)).status.tolist() == ["broken", "unbroken", "unbroken"]


@pytest.mark.parametrize(("net", "truth"), [(Cells(), TARGETS), (Colours(), MASKS)])
@pytest.mark.parametrize("fault", ["raise", "nan"])
def test_a_failure_under_attack_is_an_error_with_nothing_right(net, truth, fault):
    def before(x):
        if x.shape[-1] == 24 and x.max() < 159 / 255:
            assert fault != "raise"
            return x + torch.where(x > 0.5, torch.inf, 0) * (1 if isinstance(net, Cells) else 0)
        return x

    def after(y):
        return [one | {"scores": one["scores"].where(one["scores"] < 1, torch.nan)} for one in y]

    model = Behind(net, before, after) if isinstance(net, Cells) else Behind(net, lambda x: before(x) * 1)
    if fault == "nan" and isinstance(net, Colours):
        model.before = lambda x: x * (torch.nan if x.shape[-1] == 24 and x.max() < 159 / 255 else 1)
    result = feint.attack(model, (IMAGES, truth), EPS, ONE_STEP)
    assert (result.status[2], result.rows.robust[2, 0]) == ("error", 0)
    assert figures(result)[0][1] < figures(feint.attack(net, (IMAGES, truth), EPS, ONE_STEP))[0][1]


def test_results_do_not_depend_on_the_other_images_and_the_model_is_left_alone():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 4, 1))
    images, _, masks = scenes(mixed=False)
    before, state = cloudpickle.dumps(net), torch.get_rng_state()
    whole = feint.attack(net, (torch.stack(images), torch.stack(masks)), feint.L2(1), PGD(steps=3))
    assert cloudpickle.dumps(net) == before
    assert torch.get_rng_state().equal(state)
    alone = feint.attack(net, (images, masks), feint.L2(1), PGD(steps=3), limit=1)
    assert whole.adversarial.shape == (3, 3, 12, 16)
    assert whole.adversarial[alone.rows.index[0]].equal(alone.adversarial[0])


def test_the_counts_are_those_that_the_model_saw():
    seen = [0, 0]

    def model(x):
        seen[0] += len(x := x + 0)
        if x.requires_grad:
            x.register_hook(lambda gradient: seen.__setitem__(1, seen[1] + len(gradient)))
        return Colours()(x)

    result = feint.attack(model, (IMAGES, MASKS), EPS, DAG(steps=3))
    # One call tried the model with a list of images, and failed before it counted.
    assert [result.cost.forward - 1, result.cost.backward] == seen
    assert result.rows.backward[0] == 3


def test_an_image_with_no_objects_is_attacked_for_false_alarms():
    def faint(images):
        box = torch.tensor([[0.0, 0, 4, 4]])
        return [{"boxes": box, "labels": torch.ones(1).long(), "scores": 3.1 * x[0, :1, 0]} for x in images]

    empty = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    result = quick(faint, (IMAGES[:2], [empty, TARGETS[1]]))
    assert (result.rows.clean[0], result.status[0]) == (1, "broken")


def test_saturated_scores_put_the_result_in_doubt():
    def sure(images):
        return [one | {"scores": torch.sigmoid(1e4 * one["scores"])} for one in Cells()(images)]

    with pytest.raises(InputError, match="no gradient"):
        quick(sure, (IMAGES, TARGETS))
    mostly = lambda images: (sure if images[0].shape[-1] == 24 else Cells())(images)  # noqa: E731
    assert any("have a gradient" in doubt for doubt in quick(mostly, (IMAGES, TARGETS)).summary.doubts)


@pytest.mark.parametrize(("model", "truth"), [(Cells(), TARGETS), (Colours(), MASKS), (Colours(), None)])
def test_a_stored_run_checks_resumes_and_reads_back_as_coco(model, truth, tmp_path):
    hostile = lambda content: content["categories"][0].update(name="<script>")  # noqa: E731
    data = write_coco(tmp_path / "coco", hostile) if truth is None else (IMAGES, truth)
    result = quick(model, data, out=tmp_path / "run")
    assert check(tmp_path / "run", model, data).passed
    assert not check(tmp_path / "run", Behind(model, before=lambda x: x * 0.9), data).passed
    again = quick(model, tmp_path / "run/adversarial", feint.Linf(0))
    assert [clean for clean, _ in figures(again)] == [attacked for _, attacked in figures(result)]
    next((tmp_path / "run/shards").iterdir()).unlink()
    assert figures(quick(model, data, out=tmp_path / "run")) == figures(result)
    summary, page = json.loads((tmp_path / "run/summary.json").read_text()), (tmp_path / "run/report.html").read_text()
    assert next(iter(summary["measures"].values()))["attacked"] == [figures(result)[0][1]]
    assert ('class="box right"' in page) == (truth is TARGETS)
    assert "<script>" not in page
    assert ("&lt;script&gt;" in page) == (truth is None)


@pytest.mark.parametrize(
    ("data", "shape"),
    [
        (([x.permute(1, 2, 0).numpy() for x in IMAGES], [m.numpy().astype(np.uint8) for m in MASKS]), (12, 16, 3)),
        (([x.permute(1, 2, 0) for x in IMAGES], [m[..., None] for m in MASKS]), (12, 16, 3)),
        (([Image.fromarray(x.permute(1, 2, 0).numpy()) for x in IMAGES], [m[None] for m in MASKS]), (3, 12, 16)),
        (torch.utils.data.StackDataset([x / 255 for x in IMAGES], MASKS), (3, 12, 16)),
        (list(zip(IMAGES, MASKS, strict=True)), (3, 12, 16)),
    ],
)
def test_data_as_people_hold_it(data, shape):
    result = feint.attack(Colours(), data, EPS, ONE_STEP)
    assert figures(result) == figures(feint.attack(Colours(), (IMAGES, MASKS), EPS, ONE_STEP))
    assert result.adversarial[0].shape == shape


def test_void_pixels_are_not_scored():
    masks = [mask.where(mask > 0, 255) for mask in MASKS]
    result = quick(Colours(), (IMAGES, masks))
    assert result.status.tolist() == ["broken", "unbroken", "unbroken"]
    assert figures(result)[1] == pytest.approx((1, 2 / 3))


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (Cells(), (IMAGES, MASKS), {}, "detector, and the data has masks"),
        (Colours(), (IMAGES, TARGETS), {}, "segmenter's, and the data has boxes"),
        (Colours(), (IMAGES, MASKS[:2]), {}, "3 images and 2 targets"),
        (Colours(), (IMAGES, [mask + 4 for mask in MASKS]), {}, "the model has 4 classes"),
        (Colours(), (IMAGES, [mask / 255 for mask in MASKS]), {}, "fractions"),
        (lambda x: x[:, :1] - 0.5, (IMAGES, [255 * (mask > 0) for mask in MASKS]), {}, "give mask > 0"),
        (Colours(), (IMAGES, MASKS[::-1]), {}, "is shaped"),
        (Colours(), ([x / 100 - 1 for x in IMAGES], MASKS), {}, "outside the bounds"),
        (Cells(), (IMAGES, [t | {"boxes": t["boxes"].flip(1)} for t in TARGETS]), {}, "ends before it starts"),
        (lambda x: x.mean((2, 3)), (IMAGES, MASKS), {}, r"\(it gives torch.float32 shaped \(1, 3\)"),
        (lambda x: x + torch.rand_like(x), (IMAGES, MASKS), {}, "another answer each time"),
        (lambda x: torch.from_numpy(Colours()(x)["out"].detach().numpy()), (IMAGES, MASKS), {}, "no gradient"),
        (Cells(), (IMAGES, TARGETS), {"threat": feint.Linf(8)}, "8/255"),
        (Cells(), (IMAGES, TARGETS), {"threat": feint.Linf()}, "take a budget"),
        (Cells(), (IMAGES, TARGETS), {"target": 1}, "no target"),
        (Cells(), (IMAGES, TARGETS), {"attack": Square()}, "Attacks that do: DAG, Houdini, PGD"),
        (Cells(), (IMAGES, TARGETS), {"attack": PGD(loss="dlr")}, "takes the loss ce"),
        (nn.Flatten(), (torch.rand(2, 3, 2, 2), torch.zeros(2)), {}, "For a classifier, use PGD"),
    ],
)
def test_refusals(model, data, options, message):
    with pytest.raises(InputError, match=message):
        feint.attack(model, data, **{"threat": EPS, "attack": DAG(steps=1)} | options)


def test_suppressed_boxes_share_the_gradient():
    logits = torch.tensor([2.0, 1.0, 0.5], requires_grad=True)
    boxes, scores = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [30, 0, 40, 10]]), logits.sigmoid()
    with Suppressed() as suppressed:
        reported = scores[nms(boxes, scores, 0.5)]
    confidence = suppressed.confidence(reported)
    assert confidence.tolist() == pytest.approx([2, 0.5], abs=1e-5)
    assert torch.autograd.grad(confidence[0], logits)[0].tolist() == pytest.approx([0.75, 0.25, 0], abs=1e-5)


class Tapped(nn.Module):
    """A convolution whose output is read past its norm, so that folding the two is wrong."""

    def __init__(self, share):
        super().__init__()
        self.conv, self.norm, self.head, self.share = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), share
        self.norm.running_var.fill_(0.01)
        self.norm.running_mean.fill_(0.3)

    def forward(self, x):
        z = self.conv(x)
        return self.head(self.norm(z) + self.share * z)


@pytest.mark.parametrize(("share", "folds"), [(0, True), (-20, False)])
def test_norms_are_folded_only_where_that_changes_nothing(share, folds):
    torch.manual_seed(0)
    net, layers, x = Tapped(share).eval(), Layers(), IMAGES[0][None] / 255
    with layers.watching():
        scores = net(x)
    assert layers.norms() == {net.conv: net.norm}
    assert torch.allclose(Layered(layers, torch.float32)(net, x), scores, atol=1e-4) == folds
    mask = scores.argmax(1)
    result = feint.attack(net, (x, mask), EPS, FGSM())
    gradient = torch.autograd.grad(nn.functional.cross_entropy(net(x.requires_grad_()), mask), x)[0]
    stepped = feint.attack(net, (x.detach() + 8 / 255 * gradient.sign(), mask), feint.Linf(0), FGSM())
    assert result.robust_accuracy == min(stepped.clean_accuracy, 1)


def test_low_precision_costs_no_strength(monkeypatch):
    images = [nn.functional.interpolate(x[None], scale_factor=2)[0] for x in IMAGES[:2]]
    masks = [mask.repeat_interleave(2, 0).repeat_interleave(2, 1) for mask in MASKS[:2]]
    wide = nn.Sequential(nn.Conv2d(3, 1536, 1, bias=False), nn.Conv2d(1536, 3, 1, bias=False), Colours())
    wide[0].weight.data, wide[1].weight.data = (
        torch.eye(3).repeat(512, 1)[..., None, None],
        torch.eye(3).repeat(1, 512)[..., None, None] / 512,
    )
    types = set()
    wide[2].register_forward_pre_hook(lambda _, inputs: types.add(inputs[0].dtype))
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    result = feint.attack(wide, (images, masks), EPS, DAG(steps=2))
    assert torch.bfloat16 in types
    assert result.rows.robust[:, 0] == pytest.approx([160 / 192 / 3, 1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("model", "truth"), [(Cells(), TARGETS), (Colours(), MASKS)])
def test_on_cuda(model, truth):
    here, there = (feint.evaluate(model, (IMAGES, truth), EPS, device=name) for name in ("cpu", "cuda"))
    assert figures(there) == figures(here) and there.status.tolist() == here.status.tolist()


def test_a_logit_map_within_the_unit_interval_is_not_read_as_probabilities():
    images, masks = [torch.full((3, 8, 8), 0.4)], [torch.ones(8, 8, dtype=torch.long)]
    for model in (lambda x: x[:, :1] - 0.2, feint.Model(lambda x: x[:, :1].sigmoid() / 2, output_key="logit")):
        assert feint.attack(model, (images, masks), EPS, ONE_STEP).measures["mIoU"].attacked == [1]


def test_a_segmenter_with_several_maps_needs_an_output_key():
    segmenter = Colours()

    def two_heads(x):
        return -segmenter(x)["out"], segmenter(x)["out"]

    with pytest.raises(InputError, match="output_key"):
        feint.attack(two_heads, (IMAGES, MASKS), EPS, ONE_STEP)
    selected = feint.attack(feint.Model(two_heads, output_key=1), (IMAGES, MASKS), EPS, ONE_STEP)
    assert figures(selected) == figures(feint.attack(segmenter, (IMAGES, MASKS), EPS, ONE_STEP))
