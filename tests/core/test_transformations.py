import json

import numpy as np
import pytest
import torch
from PIL import Image

import feint
from feint import L2, BlindSpot, Camera, Flow, InputError, Linf, Patch, Physical, Rotation, Union
from feint.core.threats.entries import as_entry, constructor, from_entry
from feint.evaluation.composite.reach import Reach
from feint.evaluation.composite.spelling import parse, spell

BOUNDS = (0.0, 1.0)
X = torch.rand(4, 3, 7, 7, generator=torch.Generator().manual_seed(0))
CROSS = (".#.", "###", ".#.")
THREATS = [
    Rotation(12.5, 1),
    Flow(0.25),
    Patch((2, 3), at=(1, 0)),
    Patch(3, at=(1, 0), degrees=20, zoom=0.25),
    Patch(3, zoom=0.5),
    BlindSpot(L2(0.5), 0.7, -0.1),
    Union(Linf(8 / 255), Rotation(), Patch(2)),
    Union(Flow(), BlindSpot(Linf(0.1), 0.9), BlindSpot(Linf(0.1), 0.8)),
    Physical(Union(Linf(0.1), L2(1)), Camera(noise=0.1, degrees=5)),
    Physical(Patch(3)),
]


def rendered(threat, *parameters, x=X, bounds=BOUNDS):
    return threat.render(x, torch.tensor(parameters).float().expand(len(x), -1), bounds)


def test_rotation_turns_anticlockwise_then_moves_down_and_right():
    expected = torch.zeros_like(X)
    expected[..., 2:, :-1] = X.rot90(1, (2, 3))[..., :-2, 1:]
    assert torch.allclose(rendered(Rotation(90, 2), 1, 1, -0.5), expected, atol=1e-5)
    assert torch.allclose(
        rendered(Rotation(90, 2), 1, 1, -0.5, x=X * 2 - 1, bounds=(-1, 1)), expected * 2 - 1, atol=1e-5
    )


def test_a_flow_reads_between_pixels_and_stops_at_the_edge():
    expected = X.lerp(torch.cat([X[..., 1:], X[..., -1:]], 3), 0.25)
    assert torch.allclose(rendered(Flow(0.25), *[0] * 49, *[1] * 49), expected, atol=1e-6)


def test_no_parameters_lead_outside_the_threat():
    assert torch.equal(rendered(Rotation(), 9, -9, 2), rendered(Rotation(), 1, -1, 1))
    assert torch.equal(rendered(Flow(), *[7] * 98), rendered(Flow(), *[1] * 98))
    expected = X.clone()
    expected[..., 5, :3] = expected[..., 4:, 1] = 1
    assert torch.equal(rendered(Patch(CROSS), 99, -5, *[3] * 27), expected)
    assert torch.equal(rendered(Patch(CROSS, at=(4, 0)), 1, 1, *[3] * 27), expected)
    spot = rendered(BlindSpot(Linf(0.1), 0.5, 0.05), *[9] * 147)
    assert torch.allclose(spot, X / 2 + 0.25 + 0.05 + 0.1, atol=1e-6)


def test_a_posed_patch_turns_about_its_centre_and_no_further_than_its_limit():
    values = torch.rand(3, 3, 3, generator=torch.Generator().manual_seed(1))
    for turn, shown in ((0, values), (5, values.rot90(1, (1, 2)))):
        posed = rendered(Patch(CROSS, degrees=90), 4, 1, turn, 1, *values.flatten())
        assert torch.allclose(posed, rendered(Patch(CROSS), 4, 1, *shown.flatten()), atol=1e-5)
    area = rendered(Patch(4, zoom=0.5), 4, 4, 0, 9, *[1] * 16, x=torch.zeros(1, 1, 12, 12)).sum()
    assert area == pytest.approx(36, rel=0.05)


@pytest.mark.parametrize("shift", [0.5, 1.7, 3, 4.5])
def test_the_box_of_a_grey_flow_is_exact(shift):
    x, flow, generator = X[:, :1], Flow(shift), torch.Generator().manual_seed(1)
    reach = Reach(1, flow)
    region = reach.region(x, BOUNDS)
    for _ in range(20):
        image = flow.render(x, torch.randn(4, 98, generator=generator), BOUNDS)
        assert ((image >= region.low - 1e-6) & (image <= region.high + 1e-6)).all()
    wanted = reach.project(x + 0.4 * torch.randn(x.shape, generator=generator), region, BOUNDS)
    assert torch.allclose(flow.render(x, reach.parameters(wanted, x, BOUNDS), BOUNDS), wanted, atol=1e-5)


@pytest.mark.parametrize("threat", [*THREATS, Patch(CROSS), Physical(BlindSpot(Linf(0.1)), levels=256)], ids=str)
def test_json_and_python_give_the_threat_back(threat):
    assert from_entry(json.loads(json.dumps(as_entry(threat)))) == threat
    assert eval(constructor(threat), {"feint": feint}) == threat


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_the_command_line_gives_the_threat_back(threat):
    assert parse(spell(threat)) == threat


def test_a_masked_ball_survives_json_and_has_no_flags():
    threat = Linf(0.1, mask=[[1, 0], [0, 1]])
    assert from_entry(json.loads(json.dumps(as_entry(threat)))) == threat != Linf(0.1)
    assert constructor(threat) == "feint.Linf(0.1, mask=mask)" and spell(threat) is None


def test_masks_come_as_arrays_text_or_pictures(tmp_path):
    mask = Patch(CROSS).mask()
    Image.fromarray(mask.numpy()).save(tmp_path / "a@b.png")
    Image.fromarray(np.stack([np.zeros((3, 3)), 255 * mask.numpy()], 2).astype("uint8")).save(tmp_path / "clear.png")
    assert Patch(mask) == Patch(mask.float().numpy()) == parse([f"patch:{tmp_path}/a@b.png"]) == Patch(CROSS)
    assert parse([f"patch:{tmp_path}/clear.png@1,2"]) == Patch(CROSS, (1, 2))
    assert Patch(torch.ones(2, 3)) == Patch((2, 3)) and spell(Patch(CROSS)) is None


@pytest.mark.parametrize(("dark", "bright", "kind"), [(0, 1, "uint8"), (9, 100, "uint8"), (2000, 60000, "uint16")])
def test_a_mask_picture_may_have_any_depth_and_brightness(dark, bright, kind, tmp_path):
    Image.fromarray(np.where(Patch(CROSS).mask(), bright, dark).astype(kind)).save(tmp_path / "mask.png")
    assert parse([f"patch:{tmp_path}/mask.png"]) == Patch(CROSS)
    Image.fromarray(np.zeros((3, 3), kind)).save(tmp_path / "mask.png")
    with pytest.raises(InputError, match="all black"):
        parse([f"patch:{tmp_path}/mask.png"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Rotation(-1), "degrees"),
        (lambda: Flow(float("nan")), "shift"),
        (lambda: Patch(0), "side in pixels"),
        (lambda: Patch(0.1), "side in pixels"),
        (lambda: Patch(torch.rand(3, 3)), "mask"),
        (lambda: Patch(3, at=(-1, 0)), "place"),
        (lambda: BlindSpot(Rotation()), "norm ball"),
        (lambda: Physical(Linf()), "budget"),
        (lambda: Union(Physical(Linf(0.1)), L2(1)), r"Physical\(Union"),
        (lambda: parse(["spin:3"]), "Choose from"),
        (lambda: parse(["rotation:a"]), "rotation:DEGREES,PIXELS"),
        (lambda: parse(["patch:5x5@3"]), "@ROW,COLUMN"),
        (lambda: parse(["patch:absent.png"]), "cannot be read"),
        (lambda: parse(["blindspot:0.8"]), "--eps"),
        (lambda: parse(["physical"]), "--eps"),
        (lambda: parse(["physical:fog=1", "linf:0.1"]), "no setting"),
    ],
)
def test_nonsense_is_refused(make, words):
    with pytest.raises(InputError, match=words):
        make()
