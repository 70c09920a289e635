"""Fitted attacks by themselves: closed forms, the contract of `fit` and `apply`, files, and the papers' claims."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import toy
from PIL import Image
from torch import nn
from torch.nn import functional

import feint
from feint import L2, InputError, Linf, Patch, Physical, attacks, demo
from feint.attacks import ATN, GAP, UAN, AdversarialPatch, AdvGAN, Latent, Natural, Reprogram, Universal
from feint.core.imaging import roughness, unprintability
from feint.core.saved import Saved

NET = toy.net()
X = toy.samples(64)[0]
Y = NET(X).argmax(1)
SLOPE = (NET[1].weight[1] - NET[1].weight[0]).detach().view(1, 6, 6)
DIGITS, TRAIN = demo.digits(), demo.digits("train")
CROSS = (".#.", "###", ".#.")
CASES = [
    (Universal(epochs=4), Linf(0.1)),
    (Universal(epochs=4, tile=4), Physical(L2(0.5))),
    (AdversarialPatch(epochs=4), Patch(CROSS)),
    (AdversarialPatch(epochs=4), Patch(3, degrees=30, zoom=0.2)),
    (GAP(epochs=2), L2(0.5)),
    (GAP(epochs=2, universal=True), Linf(0.1)),
    (ATN(epochs=2), Linf(0.1)),
    (AdvGAN(epochs=np.int64(2)), Linf(0.1)),
    (UAN(epochs=2), L2(0.5)),
]


def answers(net, x):
    with torch.no_grad():
        return net(x).argmax(1)


def share(hits):
    return float(hits.float().mean())


@pytest.mark.parametrize("mask", [None, torch.arange(6) < 2], ids=["whole", "masked"])
@pytest.mark.parametrize("ball", [Linf, L2])
def test_a_universal_change_is_the_best_on_a_linear_model(ball, mask):
    slope = SLOPE if mask is None else SLOPE * mask
    found = Universal(epochs=12).fit(NET, (X, Y), ball(0.1, mask=mask), target=1).perturbation
    assert 0.99 < (found * SLOPE).sum() / (0.1 * slope.norm(1 if ball is Linf else 2)) < 1.001


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_patch_is_the_best_on_a_linear_model_whatever_its_logits(scale):
    found = AdversarialPatch(epochs=4).fit(lambda x: scale * NET(x), (X, Y), Patch(3, at=(1, 2)), target=1).patch
    assert torch.equal(found, (SLOPE[:, 1:4, 2:5] > 0).float())


@pytest.mark.parametrize(("method", "threat"), CASES, ids=[f"{method.name} {threat}" for method, threat in CASES])
def test_the_contract(method, threat, tmp_path):
    net, shares, state = toy.net(), [], torch.get_rng_state()
    with torch.inference_mode():
        fitted = replace(method).fit(net, (X[:32], Y[:32]), threat, target=1, progress=lambda _, at: shares.append(at))
    assert shares == sorted(shares) and len(shares) > 2 and shares[-1] == 1
    assert net.training and net[1].weight.grad is None and torch.equal(state, torch.get_rng_state())

    net.register_forward_hook(lambda *_: pytest.fail("apply asked the model"))
    x = X[32:]
    examples = fitted.apply(x)
    assert (examples != x).flatten(1).any(1).all() and ((examples - x) * SLOPE).mean() > 0
    assert isinstance(threat, Patch) or threat.digital.contains(examples, x, (0, 1)).all()
    assert torch.allclose(fitted.apply(x[[7, 2]]), examples[[7, 2]], atol=1e-5)
    as_saved = (255 * x).round().byte().permute(0, 2, 3, 1).numpy()
    assert torch.allclose(fitted.apply(as_saved).permute(0, 3, 1, 2), examples, atol=1e-5)

    fitted.save(tmp_path / "new" / "attack.safetensors")
    loaded = attacks.load(tmp_path / "new" / "attack.safetensors")
    assert loaded == method and torch.equal(loaded.apply(x), examples)
    assert torch.equal(replace(method).fit(toy.net(), (X[:32], Y[:32]), threat, target=1).apply(x), examples)


def test_a_universal_change_beats_noise_on_held_out_digits():
    net, (x, _) = demo.plain_model(), DIGITS
    change = Universal(epochs=4).fit(net, TRAIN, Linf(0.3), limit=500).perturbation
    noise = 0.3 * torch.randn(change.shape, generator=torch.Generator().manual_seed(0)).sign()
    fooled, by_noise = (share(answers(net, (x + part).clamp(0, 1)) != answers(net, x)) for part in (change, noise))
    assert fooled > by_noise + 0.3


def test_a_patch_works_at_held_out_places_on_held_out_digits():
    net, x = demo.plain_model(), DIGITS[0][DIGITS[1] != 2][:300].clone()
    patch = AdversarialPatch(epochs=6).fit(net, TRAIN, Patch(14), target=2, limit=500).patch

    def reached(values):
        for image, (top, left) in zip(x, np.random.default_rng(0).integers(15, size=(len(x), 2)), strict=True):
            (copy := image.clone())[:, top : top + 14, left : left + 14] = values
            yield copy

    fitted, flipped = (share(answers(net, torch.stack([*reached(p)])) == 2) for p in (patch, patch.mT))
    assert fitted > flipped + 0.25


def test_the_penalties_make_a_patch_smooth_and_printable():
    def fitted(**weights):
        return AdversarialPatch(epochs=6, **weights).fit(NET, (X, Y), Patch(4, at=(1, 1)), target=1).patch

    palette = [[0.2], [0.7]]
    assert roughness(fitted(smoothness=1000)) < 0.3 * roughness(fitted())
    assert unprintability(fitted(printability=1000, palette=palette), palette=torch.tensor(palette)) < 0.02


def test_a_patch_exports_as_a_png_that_is_clear_outside_its_mask(tmp_path):
    fitted = AdversarialPatch(epochs=2).fit(NET, (X, Y), Patch(CROSS))
    fitted.save_png(tmp_path / "patch.png", scale=4)
    grey, opacity = np.asarray(Image.open(tmp_path / "patch.png")).transpose(2, 0, 1)[:, ::4, ::4]
    assert np.abs(grey / 255 - fitted.patch[0].numpy()).max() <= 0.51 / 255
    assert (opacity == 255 * Patch(CROSS).mask().numpy()).all()


@pytest.mark.parametrize("kind", [GAP, ATN, AdvGAN])
def test_a_generator_fools_held_out_samples_of_both_classes(kind):
    """On two classes no one change can do that, so it must have learned to look at its input."""
    signs = 2 * (torch.arange(64) % 2) - 1
    x = 0.5 + 0.2 * (X - 0.5) + 0.08 * signs.view(-1, 1, 1, 1)

    def net(x):
        return (x.mean((1, 2, 3)) - 0.5)[:, None] * torch.tensor([-20.0, 20])

    examples = kind(epochs=30).fit(net, x[:32], Linf(0.15)).apply(x[32:])
    assert share(answers(net, examples) != answers(net, x[32:])) > 0.9


@pytest.mark.parametrize("kind", [Latent, Natural])
def test_latent_examples_lie_on_the_users_decoder_and_near_the_closed_form(kind):
    basis = torch.linalg.qr(torch.randn(36, 3, generator=torch.Generator().manual_seed(0))).Q.T
    x = (0.5 + (X[:12].flatten(1) - 0.5) @ basis.T @ basis).view(-1, 1, 6, 6)
    method = kind(decoder=lambda code: 0.5 + code @ basis, latent=3, radius=0.6)
    result = feint.attack(NET, x, L2(), method)
    drawn = result.adversarial.flatten(1) - 0.5
    assert (result.status == "broken").all() and torch.allclose(drawn @ basis.T @ basis, drawn, atol=1e-5)
    nearest = (NET(x).diff().abs()[:, 0] / (basis @ SLOPE.flatten()).norm()).detach().numpy()
    assert (result.rows.distance > 0.999 * nearest).all() and np.median(result.rows.distance / nearest) < 1.3


def test_latent_examples_come_from_a_vae_that_is_fitted_saved_and_loaded(tmp_path):
    net, x = demo.plain_model(), DIGITS[0][:16]
    Latent(epochs=2, batch=16, width=4, radius=4).fit(net, TRAIN, limit=800).save(tmp_path / "vae.safetensors")
    loaded = attacks.load(tmp_path / "vae.safetensors")
    assert share(answers(net, loaded.apply(x, model=net)) != answers(net, x)) > 0.8
    with pytest.raises(InputError, match="model="):
        loaded.apply(x)


def test_a_frozen_model_is_reprogrammed_for_another_task(tmp_path):
    """The digit classifier learns to tell three kinds of digit apart that are shrunk and mirrored."""
    x, y = (part[TRAIN[1] < 3][:400] for part in TRAIN)
    task, net = (functional.adaptive_avg_pool2d(x.mT, 10), y), demo.plain_model()
    weights = net[0].weight.clone()
    outcome = feint.reprogram(net, task, Reprogram(size=28, channels=1, epochs=12), out=tmp_path)
    assert outcome.samples == 200 and outcome.accuracy > max(outcome.chance + 0.15, outcome.blank_accuracy)
    assert torch.equal(net[0].weight, weights) and Image.open(tmp_path / "program.png").size == (28, 28)

    loaded = attacks.load(tmp_path / "attack.safetensors")
    assert loaded.read(net(loaded.apply(task[0][outcome.index]))).argmax(1).tolist() == outcome.predictions.tolist()
    assert feint.reprogram(net, task, loaded).index.tolist() == outcome.index.tolist()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda header, _: header.update(format=99), "newer feint"),
        (lambda header, _: header.update(kind="PGD"), "not one of"),
        (lambda header, _: header["settings"]["scope"].update(shape=[10**6] * 3), "damaged"),
        (lambda header, _: header["settings"]["method"].update(epochs=-1), "damaged"),
        (lambda _, tensors: tensors["net.values"].fill_(torch.nan), "NaN"),
        (
            lambda header, _: header.update(
                kind="Latent", settings=header["settings"] | {"method": {"decoder": "a.py:b"}}
            ),
            "names a network",
        ),
    ],
)
def test_a_bad_file_is_refused(change, words, tmp_path):
    saved = Universal(epochs=1).fit(NET, X[:8], Linf(0.1)).saved()
    header = {"format": 1, "kind": saved.kind, "settings": saved.settings}
    change(header, saved.tensors)
    safetensors.torch.save_file(dict(saved.tensors), tmp_path / "file", {"feint": json.dumps(header)})
    with pytest.raises(InputError, match=words):
        attacks.load(tmp_path / "file")


def test_a_file_of_format_one_opens(tmp_path):
    scope = {"shape": [2], "bounds": [0, 1], "threat": {"norm": "Linf", "eps": 0.25}, "target": None, "canvas": []}
    tensors = {"net.values": torch.tensor([1.0, -0.5]), "seen": torch.zeros(0, dtype=torch.long)}
    Saved("Universal", {"method": {}, "scope": scope}, tensors).write(tmp_path / "file")
    assert attacks.load(tmp_path / "file").apply(torch.tensor([[0.875, 0.5]])).tolist() == [[1, 0.375]]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Universal().apply(X), "not fitted"),
        (lambda: Universal(epochs=0), "epochs"),
        (lambda: Universal().fit(NET, X, Linf()), "budget"),
        (lambda: Universal().fit(NET, X, Patch(2)), "works in Linf, L2"),
        (lambda: Universal().fit(NET, X, Linf(8)), "8/255"),
        (lambda: Universal().fit(NET, X, Linf(0.1), seed=-1), "seed"),
        (lambda: Universal().fit(NET, X, Linf(0.1), target=Y), "one class"),
        (lambda: Universal().fit(lambda x: np.array(x.tolist()).mean((1, 2)), X, Linf(0.1)), "gradient"),
        (lambda: Universal(tile=2).fit(nn.Linear(4, 2), torch.rand(4, 4), Linf(0.1)), "for images"),
        (lambda: Universal(epochs=1).fit(NET, X, Linf(0.1)).apply(DIGITS[0]), "shaped"),
        (lambda: Universal(epochs=1).fit(NET, X, Linf(0.1)).apply(X + 1), "bounds"),
        (lambda: AdversarialPatch().fit(NET, X, Linf(0.1)), "needs a patch"),
        (lambda: AdversarialPatch(palette=[[1, 0, 0]]).fit(NET, X, Patch(2)), "one for each channel"),
        (lambda: Latent(decoder=nn.Linear(3, 5), latent=3).fit(NET, X), "cannot draw"),
        (lambda: feint.reprogram(NET, DIGITS, Reprogram(size=6, channels=1)), "smaller than its canvas"),
        (lambda: feint.reprogram(NET, (X, Y)), "Set its size and channels"),
        (lambda: feint.attack(NET, X, Linf(0.1), Reprogram()), "feint.reprogram"),
    ],
)
def test_what_cannot_work_is_refused(call, words):
    with pytest.raises(InputError, match=words):
        call()
