import shlex
from pathlib import Path

import numpy as np
import pytest
import skops.io
import torch
from PIL import Image
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline, make_union
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

import feint
from feint.cli import main
from feint.core.errors import InputError

TEXTS, LABELS = ["free prize", "win cash", "lunch today", "see mum"], ["spam", "spam", "ham", "ham"]


def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2))


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("sms.csv").write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in zip(TEXTS, LABELS, strict=True)))
    return lambda line: (main(shlex.split(line)), "".join(capfd.readouterr()))


@pytest.fixture
def photos(tmp_path):
    draw = np.random.default_rng(0)
    for row, shape in enumerate([(20, 31), (40, 17), (25, 25), (30, 21)]):
        (folder := tmp_path / "photos" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw.integers(0, 256, (*shape, 3), np.uint8)).save(folder / f"{row}.png")
    return tmp_path / "photos"


@pytest.mark.parametrize(("size", "crop"), [((8, 8), None), (8, None), (11, 8), ([9, 12], (8, 8))])
def test_resized_reads_images_as_torchvision_does(photos, size, crop):
    steps = transforms.Compose([transforms.Resize(size), transforms.CenterCrop(8), transforms.ToTensor()])
    _, data = feint.io.prepare(feint.io.resized(net(), size, crop), photos)
    torch.testing.assert_close(data.read(data.index), torch.stack([x for x, _ in ImageFolder(photos, steps)]))


@pytest.mark.parametrize("sizes", [(0,), (8.5,), ("88",), ((8, 8, 3),), (8, 9)])
def test_resized_refuses_other_sizes(sizes):
    with pytest.raises(InputError, match="size"):
        feint.io.resized(net(), *sizes)


def test_photos_of_another_size_lead_to_resized(run, photos):
    torch.save(net().state_dict(), "w.pt")
    Path("m.py").write_text(
        "import feint\nfrom torch import nn\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 2))\n"
        "def sized(): return feint.io.resized(net(), 8)\n"
    )
    job = "photos --weights w.pt --method fgsm --eps 8/255"
    status, said = run(f"attack m.py:net {job}")
    assert status == 2 and "feint.io.resized" in said
    assert run(f"attack m.py:sized {job} --out run")[0] == run("check run --trust-code")[0] == 0
    assert feint.load("run").adversarial.shape == (4, 3, 8, 8)


@pytest.mark.parametrize("first", [CountVectorizer(), make_union(CountVectorizer())])
def test_a_pipeline_of_text_is_never_taken_for_one_of_tables(run, first):
    model = make_pipeline(first, MultinomialNB()).fit(TEXTS, LABELS)
    skops.io.dump(model, "spam.skops")
    status, said = run("evaluate spam.skops sms.csv --eps 0.1")
    assert status == 2 and "--threat words" in said
    assert run("evaluate spam.skops sms.csv --threat edits:2 --effort quick --out run")[0] == run("check run")[0] == 0
    result = feint.load("run")
    assert result.clean_accuracy == 1 > result.robust_accuracy == model.score(result.adversarial, LABELS)


@pytest.mark.parametrize("images", [False, True])
def test_texts_under_a_norm_lead_to_their_threats(run, images, request):
    if images:
        request.getfixturevalue("photos")
    Path("m.py").write_text("def f(texts): return [[len(text), 9] for text in texts]")
    status, said = run("evaluate m.py:f sms.csv --eps 0.1")
    assert status == 2 and "--threat words" in said


def test_slips_get_their_remedy(run):
    assert "commas" in run("evaluate m.py:net photos --mean 0.5 0.4 0.3")[1]
    assert "commas" not in run("evaluate m.py:net photos more")[1]
    with pytest.raises(InputError, match="load_state_dict"):
        feint.io.load_model(net().state_dict())


def test_a_job_on_arrays_says_what_other_data_needs(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b,label\n0.1,0.2,0\n0.3,0.4,1\n")
    with pytest.raises(InputError, match=r"rows of features.*\.npz"):
        feint.io.prepare(nn.Linear(2, 2), tmp_path / "rows.csv", train=True)
    with pytest.raises(InputError, match="Words"):
        feint.io.prepare(len, (TEXTS, LABELS))
