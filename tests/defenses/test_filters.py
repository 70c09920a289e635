import io

import numpy as np
import pytest
import torch
import toy
from PIL import Image
from scipy import ndimage
from torch.nn import functional

import feint
from feint import defenses
from feint.defenses import JPEG, BitDepth, Consensus, Gaussian, Mean, Median, NonLocalMeans

SHAPES = [(3, 3, 32, 32), (3, 1, 28, 28), (2, 3, 17, 23), (2, 3, 6, 6), (2, 3, 3, 4), (2, 2, 1, 5), (2, 3, 70, 61)]
LARGE = [(3, 3, 150, 161), (2, 2, 60, 60)]


def images(*shape, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=dtype)


def by_pillow(image, quality):
    if len(image) not in (1, 3):
        return torch.cat([by_pillow(plane[None], quality) for plane in image])
    pixels = (image * 255).round().byte().movedim(0, -1)
    Image.fromarray(pixels.squeeze(-1).numpy()).save(file := io.BytesIO(), "jpeg", quality=quality)
    return torch.tensor(np.array(Image.open(file))).view(pixels.shape).movedim(-1, 0) / 255


@pytest.mark.parametrize("shape", SHAPES + LARGE)
def test_jpeg_is_pillows_to_the_bit(shape):
    x = images(*shape)
    x[0].round_()  # the extremes, where libjpeg saturates
    for quality in (1, 20, 75, 100):
        expected = torch.stack([by_pillow(image, quality) for image in x])
        assert torch.equal(JPEG(quality)(x), expected)
        assert torch.equal(JPEG(quality).filter(x), expected)


@pytest.mark.parametrize("shape", SHAPES[1:6])
def test_smoothing_is_scipys(shape):
    x = images(*shape)
    for size in (1, 2, 3, 4, 5):
        assert np.array_equal(Median(size)(x), ndimage.median_filter(x, (1, 1, size, size)))
        assert np.allclose(Mean(size)(x), ndimage.uniform_filter(x, (1, 1, size, size)), atol=1e-6)
    assert np.allclose(Gaussian(1.3)(x), ndimage.gaussian_filter(x, (0, 0, 1.3, 1.3)), atol=1e-6)


def test_bit_depth():
    x = torch.tensor([[0, 0.1, 0.2, 0.49, 0.51, 1]])
    assert BitDepth(1)(x).tolist() == [[0, 0, 0, 0, 1, 1]]
    assert (BitDepth(2)(x) * 3).tolist() == [[0, 0, 1, 1, 2, 3]]


def test_non_local_means_and_its_gradient_follow_the_formula():
    x = images(1, 3, 5, 6, dtype=torch.float64).requires_grad_()
    patches = functional.unfold(functional.pad(x, (1, 1, 1, 1), "replicate"), 3)[0].T
    places = torch.cartesian_prod(torch.arange(5), torch.arange(6))
    near = (places[:, None] - places).abs().amax(2) <= 2
    weights = (-(patches[:, None] - patches).square().mean(2) / (90 / 255) ** 2).exp() * near
    expected = (x.flatten(2) @ weights / weights.sum(0)).view(x.shape)
    found, outer = NonLocalMeans(5, 3, 90)(x), images(3, 1, 5, 6, dtype=torch.float64).view(x.shape)
    assert torch.allclose(found, expected)
    assert torch.allclose(*(torch.autograd.grad(output, x, outer)[0] for output in (found, expected)))


def test_the_medians_surrogate_is_its_gradient_where_values_are_far_apart():
    x = torch.randperm(9, generator=torch.Generator().manual_seed(0)).view(1, 1, 3, 3).div(8).requires_grad_()
    (gradient,) = torch.autograd.grad(Median(3)(x).sum(), x)
    chosen = (Median(3)(x).flatten()[:, None] == x.flatten()).sum(0)
    assert torch.allclose(gradient.flatten(), chosen.float(), atol=1e-3)


@pytest.mark.parametrize("defense", [JPEG(30), Median(3)], ids=repr)
def test_a_surrogate_moves_the_output_further_than_the_identity_does(defense):
    x = Gaussian(1)(images(8, 3, 24, 20)).requires_grad_()
    outer = images(8, 3, 20, 24).view(x.shape) - 0.5
    (gradient,) = torch.autograd.grad(defense(x), x, outer)
    own, plain = (((defense(x + 0.02 * way.sign()) - defense(x)) * outer).sum() for way in (gradient, outer))
    assert own > 1.2 * plain > 0


def test_random_geometry_is_a_resize_with_a_draw_for_each_row():
    torch.manual_seed(0)
    x = images(1, 2, 8, 8)

    def resized(part, size):
        return functional.interpolate(part, (size, size), mode="bilinear")

    crops = [resized(x[..., top : top + 6, left : left + 6], 8) for top in range(3) for left in range(3)]
    pads = [
        functional.pad(resized(x, 8 - room), (left, room - left, top, room - top))
        for room in range(3)
        for top in range(room + 1)
        for left in range(room + 1)
    ]
    for defense, outcomes in ((defenses.RandomCrop(0.75), crops), (defenses.RandomResizePad(0.75), pads)):
        errors = (defense(x.expand(300, -1, -1, -1))[:, None] - torch.cat(outcomes)).abs().amax((2, 3, 4))
        assert errors.amin(1).max() < 1e-5 and len(errors.argmin(1).unique()) == len(outcomes)


def test_dropout_blacks_out_whole_pixels_in_evaluation_mode():
    torch.manual_seed(0)
    kept = defenses.InputDropout(0.3).eval()(torch.ones(50, 3, 10, 10))
    assert kept.unique().tolist() == [0, 1] and (kept == kept[:, :1]).all() and abs(kept.mean() - 0.7) < 0.02


def test_consensus_brings_the_members_together_within_its_budget():
    x, first, second = toy.samples(40)[0], toy.net(0), toy.net(1)
    consensus = Consensus(second, eps=0.1)
    with torch.inference_mode():
        seen = feint.defend(first).classifier.see(x.clone(), consensus)
        before, after = ((first(z).softmax(1) - second(z).softmax(1)).abs().sum() for z in (x, seen.passed))
        expected = (first(seen.passed).log_softmax(1) + second(seen.passed).log_softmax(1)) / 2
        assert torch.allclose(feint.defend(first, consensus)(x), expected)
    assert after < 0.8 * before and (seen.passed - x).abs().max() <= 0.1 + 1e-6


@pytest.mark.parametrize("name", ["bitdepth", "jpeg", "median", "mean", "gaussian", "nonlocalmeans"])
def test_a_filter_keeps_rows_apart_and_the_type(name):
    defense, x = defenses.parse(name), images(30, 3, 32, 32)
    assert torch.allclose(defense(x)[-2:], defense(x[-2:]), atol=1e-6)
    assert torch.equal(defense(x[:2, 0]), defense(x[:2, :1])[:, 0])
    assert defense(x[:0]).shape == x[:0].shape and defense(x[:1].half()).dtype == torch.float16


@pytest.mark.parametrize("defense", [JPEG(), Median(), Mean(), NonLocalMeans(3), defenses.RandomCrop()], ids=repr)
def test_a_filter_stays_on_its_device(defense):
    x = torch.empty(2, 3, 9, 9, device="meta", requires_grad=True)
    assert defense.filter(x.detach()).is_meta
    smooth = defense.surrogate(x) if defense.writes("surrogate") else defense.filter(x)
    assert torch.autograd.grad(smooth.sum(), x)[0].is_meta


@pytest.mark.parametrize(
    "spec", ["jpeg:0", "jpeg:7.5", "jpeg:high", "median:3,3", "bitdepth:size=3", "inputdropout:1", "nonlocalmeans:4"]
)
def test_bad_settings_are_refused(spec):
    with pytest.raises(feint.InputError, match=r"must be|It takes"):
        defenses.parse(spec)
