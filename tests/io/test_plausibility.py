import pytest
import torch
from torch import nn
from torch.nn import functional

from feint.core.errors import InputError
from feint.io import check_plausibility, describe_setup, load_model, prepare

GENERATOR = torch.Generator().manual_seed(0)
COLOURS = torch.rand(10, 3, generator=GENERATOR)
Y = torch.arange(80) % 10
X = COLOURS[Y, :, None, None].expand(-1, -1, 4, 4)
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def make_nearest_centroid(centroids, side=None):
    def classify(x):
        scale = 1 if side is None else x.shape[-1] / side
        return -torch.cdist(scale * functional.adaptive_avg_pool2d(x, 1).flatten(1), centroids)

    return classify


@pytest.mark.parametrize(
    ("net", "pattern", "options"),
    [
        (make_nearest_centroid((COLOURS - MEAN) / STD), r"mean=\[0.485, 0.456, 0.406\]", {"mean": MEAN, "std": STD}),
        (make_nearest_centroid(COLOURS * 255), r"std=\[0.00392", {"std": 1 / 255}),
        (make_nearest_centroid(COLOURS, 32), "resize=32", {"resize": 32}),
        (make_nearest_centroid(COLOURS.flip(1)), r"x.flip\(1\)", None),
    ],
    ids=["normalization", "scale", "size", "bgr"],
)
def test_clearly_better_preprocessing_is_the_remedy(net, pattern, options):
    with pytest.raises(InputError, match=f"(?s)on 100% .*{pattern}"):
        check_plausibility(*prepare(net, (X, Y)))
    check_plausibility(*prepare(load_model(net, **options) if options else lambda x: net(x.flip(1)), (X, Y)))
    check_plausibility(*prepare(net, (X, Y), mean=0, std=1))


def test_double_normalization():
    with pytest.raises(InputError, match=r"mean=\[0.0\] and std=\[1.0\]"):
        check_plausibility(*prepare(make_nearest_centroid(COLOURS), (X, Y), mean=MEAN, std=STD))


@pytest.mark.parametrize("seed", range(10))
def test_weak_models_pass(seed):
    generator = torch.Generator().manual_seed(seed)
    net = make_nearest_centroid(torch.randn(10, 3, generator=generator))
    x = torch.rand(80, 3, 4, 4, generator=generator)
    # With imbalanced labels, preprocessing that makes the model constant could look accurate.
    commonest = int(net(x * 255).argmax(1).mode().values)
    for labels in (Y, Y.where(Y > 7, commonest)):
        model, data = prepare(net, (x, labels))
        check_plausibility(model, data)
        assert model.cost.forward == 0


def test_accurate_model_costs_one_batch():
    batch_sizes, net = [], make_nearest_centroid(COLOURS)
    prepared = prepare(lambda x: batch_sizes.append(len(x)) or net(x), (X, Y))
    check_plausibility(*prepared)
    assert batch_sizes == [4, 8]


def test_setup_states_the_preprocessing(task):
    assert describe_setup(*prepare(task.net, task.x))["preprocessing"].endswith("Steps before the model: none.")
    setup = describe_setup(*prepare(load_model(task.net, mean=0.5, resize=6, crop=4), task.pixels))
    assert setup["preprocessing"] == (
        "Inputs are shaped (3, 8, 6), within [0.0, 1.0]. Steps before the model: uint8 pixels scaled into [0.0, 1.0]; "
        "normalization with mean (0.5) and std (1); bilinear resize to a shorter side of 6, central crop to 4 by 4."
    )


@pytest.mark.parametrize(
    ("shape", "highest", "bounds", "scale"),
    [
        ((30,), 1, (0, 1), 1),
        ((1, 4, 4), 1, (-1, 1), 1),
        ((8, 8), 16, (0, 16), 1),
        ((30,), 90, (0, 100), 1),
        ((784,), 254, (0, 1), 255),
        ((1, 4, 4), 90, (0, 1), 255),
        ((30,), 90, (0, 1), None),
        ((8, 8), 16, (0, 1), None),
    ],
)
def test_uint8_is_scaled_only_if_it_is_pixels(shape, highest, bounds, scale, refused):
    x = torch.zeros(5, *shape, dtype=torch.uint8)
    x[-1, ..., 0] = highest
    if scale is None:
        refused(rf"bounds=\(0, {highest}\)", nn.Flatten(), x, bounds=bounds)
    else:
        _, data = prepare(nn.Flatten(), x, bounds=bounds)
        assert torch.equal(data.read(data.index), x / scale)
