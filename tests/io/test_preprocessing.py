import hashlib

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from torchvision import transforms

import feint
from feint.core.errors import InputError
from feint.io import load_model, prepare, resized
from feint.io.card import card_of
from feint.io.models.processors import derive_preprocessing
from feint.io.readers.images import frame_image

SQUARE = {"height": 32, "width": 32}


def make_image(height, width):
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (12, 12, 3), np.uint8)).resize((width, height))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViT", {"size": SQUARE}),
        ("ViT", {"do_resize": False}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ConvNext", {"do_resize": False}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": SQUARE}),
        ("Bit", {"do_resize": False, "crop_size": SQUARE}),
    ],
)
def test_preprocessing_reproduces_the_processor(name, options):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    steps = derive_preprocessing(processor, 3, name)
    mean, std = (torch.tensor(values)[:, None, None] for values in (steps.mean, steps.std))
    for image in (make_image(45, width) for width in range(58, 63)):
        framed = image if steps.framing is None else frame_image(image, steps.framing, "image")
        expected = processor(image, return_tensors="pt")["pixel_values"][0]
        expected = (expected.flip(0) if steps.is_bgr else expected) * std + mean
        torch.testing.assert_close(transforms.ToTensor()(framed), expected, rtol=0, atol=2.01 / 255)


@pytest.mark.parametrize(
    ("name", "options"),
    [("Perceiver", {}), ("ViT", {"size": SQUARE, "do_pad": True, "pad_size": {"height": 40, "width": 40}})],
)
def test_other_processors_are_refused(name, options):
    with pytest.raises(InputError, match="does more than resize"):
        derive_preprocessing(getattr(transformers, f"{name}ImageProcessor")(**options), 3, name)


def test_torchvision_weights_give_the_published_model(tmp_path, monkeypatch):
    state = torchvision.models.googlenet(init_weights=False).state_dict()
    torch.save(state, tmp_path / "w.pt")
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *args, **kwargs: state)
    published = torchvision.models.googlenet(weights="DEFAULT").eval()
    loaded = load_model("torchvision:googlenet", weights=tmp_path / "w.pt", device="cpu").net.net
    x = torch.rand(1, 3, 32, 32)
    assert loaded.transform_input
    assert torch.equal(loaded(x), published(x))


def test_published_file_selects_its_own_release(tmp_path, monkeypatch):
    torch.save(torchvision.models.mobilenet_v2().state_dict(), file := tmp_path / "w.pt")
    url = f"mobilenet_v2-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V1.value, "url", url)
    assert card_of(load_model("torchvision:mobilenet_v2", weights=file)).framing.resize == 256


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"resize": 12, "crop": 8}, [transforms.Resize(12), transforms.CenterCrop(8)]),
        ({"resize": (9, 7)}, [transforms.Resize((9, 7))]),
        ({"crop": 8}, [transforms.CenterCrop(8)]),
    ],
)
def test_resize_and_crop(task, tmp_path, options, steps, as_function):
    (image := make_image(21, 30)).save(tmp_path / "a.png")
    model = load_model(task.net.forward if as_function else task.net, mean=0.5, **options)
    pipeline, x = transforms.Compose(steps), transforms.ToTensor()(image)[None]
    _, data = prepare(model, tmp_path)
    assert torch.equal(data.read(data.index)[0], transforms.ToTensor()(pipeline(image)))
    torch.testing.assert_close(prepare(model, x)[0](x), task.net(pipeline(x) - 0.5))


def test_io_is_an_attribute_of_the_package():
    assert feint.__getattr__("io").resized is resized
