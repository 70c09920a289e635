"""The kinds of model that do not classify images, each tiny. Their own benchmarks have real models and more peers."""

import json
import re
from collections import Counter
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

import feint
from features import Job, Scratch, models
from features.subjects import fit, images
from feint import Linf, attacks

_TRANSFORMER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_TILE, _RATE = 28, 16_000


def _broken(result: feint.Result) -> str:
    return f"{result.counts['broken']:,} broken"


def tables(scratch: Scratch, large: bool) -> Job:
    """A forest on the means of 16 squares of each image. feint's answer is exact; ART has only queries for forests."""
    import skops.io
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import SklearnClassifier
    from sklearn.ensemble import RandomForestClassifier

    def rows(split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = images(scratch, split, count)
        return nn.functional.avg_pool2d(x, 7).flatten(1).numpy(), y.numpy()

    forest = RandomForestClassifier(10, max_depth=6, random_state=0).fit(*rows("train", 2000))
    (x, y), eps = rows("t10k", 300 if large else 10), 0.02
    skops.io.dump(forest, model := scratch.fresh(".skops"))
    header = ",".join([*(f"square{at}" for at in range(x.shape[1])), "label"])
    np.savetxt(data := scratch.fresh(".csv"), np.c_[x, y], "%.9g", ",", header=header, comments="")

    def peer() -> np.ndarray:
        target = SklearnClassifier(forest, clip_values=(0, 1))
        found = HopSkipJump(target, norm=np.inf, max_iter=10, max_eval=500, verbose=False).generate(x)
        return found.clip(x - eps, x + eps)

    def outcome(found: Any) -> str:
        examples = found.adversarial if isinstance(found, feint.Result) else found
        return f"{((forest.predict(x) == y) & (forest.predict(np.asarray(examples)) == y)).sum()} right"

    return Job(
        f"forest, {len(x)}",
        partial(feint.evaluate, forest, (x, y), Linf(eps), bounds=(0, 1)),
        lambda: ["evaluate", model, data, "--eps", eps, "--bounds", "0,1"],
        outcome,
        {} if large else {"ART's HopSkipJump": peer},
    )


def text(scratch: Scratch, large: bool) -> Job:
    """Sentences of Python's manual, and a BERT with random weights that puts half of them in each class."""
    import transformers

    manual = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{50,120}\.", manual)))[:100]
    common = [word for word, _ in Counter(re.findall("[a-z]{2,}", manual.lower())).most_common(1000)]
    letters = [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz,."]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *common]
    tokenizer = transformers.BertTokenizer({token: number for number, token in enumerate(tokens)})
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokens), initializer_range=0.1, **_TRANSFORMER)
    net = transformers.BertForSequenceClassification(config).eval().requires_grad_(False)
    net.classifier.bias -= net(**tokenizer(sentences, padding=True, return_tensors="pt")).logits.mean(0)
    folder, data, sentences = _saved(scratch, net, tokenizer), scratch.fresh(".csv"), sentences[: 100 if large else 10]
    data.write_text("\n".join(["text", *(f'"{sentence}"' for sentence in sentences)]))
    return Job(
        f"BERT, {len(sentences)}",
        partial(feint.evaluate, (net, tokenizer), sentences, feint.Edits(2)),
        lambda: ["evaluate", f"hf:{folder}", data, "--threat", "edits:2"],
        _broken,
    )


def speech(scratch: Scratch, large: bool) -> Job:
    """Clips of noise, a quarter of a second long, and a wav2vec2 with random weights."""
    import transformers
    from scipy.io import wavfile

    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    (vocabulary := scratch.fresh(".json")).write_text(json.dumps({token: at for at, token in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(vocabulary))
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(vocab_size=len(tokens), conv_dim=(32,) * 7, **_TRANSFORMER)
    net = transformers.Wav2Vec2ForCTC(config).eval().requires_grad_(False)
    net.lm_head.weight *= 20
    net.lm_head.bias[0] = 6  # as in a trained model, most frames are blank
    clips = np.random.default_rng(0).normal(0, 3000, (10 if large else 1, _RATE // 4)).astype(np.int16)
    folder, data = _saved(scratch, net, processor), scratch.fresh()
    data.mkdir()
    for number, clip in enumerate(clips):
        wavfile.write(data / f"{number}.wav", _RATE, clip)
    return Job(
        f"wav2vec2, {len(clips)}",
        partial(feint.evaluate, (net, processor), list(clips), feint.Loudness(-25), target="OPEN"),
        lambda: ["evaluate", f"hf:{folder}", data, "--threat", "loudness:-25", "--target", "OPEN"],
        _broken,
    )


def _saved(scratch: Scratch, *parts: Any) -> Path:
    import transformers

    transformers.logging.disable_progress_bar()
    folder = scratch.fresh()
    for part in parts:
        part.save_pretrained(folder)
    return folder


def _canvases(scratch: Scratch, split: str, count: int) -> tuple[Tensor, Tensor]:
    """Two images side by side, and a mask in which each one's square has its class, counted from 1."""
    x, y = images(scratch, split, 2 * count)
    mask = (y + 1).view(count, 1, 2).repeat_interleave(_TILE, 2).expand(-1, _TILE, -1)
    return torch.cat([x[::2], x[1::2]], 3), mask.contiguous()


@cache
def _segmenter(scratch: Scratch) -> tuple[nn.Module, Path]:
    return fit(scratch, "segmenter", *_canvases(scratch, "train", 1600), 16)


def _write_coco(folder: Path, x: Tensor, masks: Tensor) -> Path:
    folder.mkdir()
    pictures, annotations = [], []
    for number, (image, mask) in enumerate(zip(x, masks, strict=True)):
        Image.fromarray((255 * image[0]).round().byte().numpy()).save(folder / f"{number}.png")
        pictures.append({"id": number, "file_name": f"{number}.png", "height": _TILE, "width": 2 * _TILE})
        for left, right in ((0, _TILE), (_TILE, 2 * _TILE)):
            shape = {"bbox": [left, 0, _TILE, _TILE], "segmentation": [[left, 0, right, 0, right, _TILE, left, _TILE]]}
            annotations.append({"id": len(annotations), "image_id": number, "category_id": int(mask[0, left]), **shape})
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 11)]
    content = {"images": pictures, "annotations": annotations, "categories": categories}
    (path := folder / "instances.json").write_text(json.dumps(content))
    return path


def scenes(scratch: Scratch, large: bool) -> Job:
    """PGD on a segmenter."""
    import torchattacks

    (net, weights), (x, masks) = _segmenter(scratch), _canvases(scratch, "t10k", 100 if large else 10)
    data, eps = _write_coco(scratch.fresh(), x, masks), 12 / 255

    def outcome(found: feint.Result | Tensor) -> str:
        examples = found.adversarial if isinstance(found, feint.Result) else found
        return f"{(net(examples).argmax(1) == masks).float().mean():.1%} of pixels"

    words = ("--weights", weights, "--method", "pgd", "--eps", "12/255")
    return Job(
        f"segmenter, {len(x)}",
        partial(feint.attack, net, (x, masks), Linf(eps), attacks.PGD(40)),
        lambda: ["attack", f"{models.__file__}:segmenter", data, *words],
        outcome,
        {"torchattacks": partial(torchattacks.PGD(net, eps, eps / 16, 40), x, masks)},
    )


def policies(scratch: Scratch, large: bool) -> Job:
    """FGSM at each of the 500 steps of CartPole. The peer is the usual loop, one observation at a time."""
    import gymnasium

    torch.manual_seed(0)
    net, episodes, eps = models.policy().requires_grad_(False), 40 if large else 4, 0.15
    rule = torch.tensor([0.1, 0.3, 2, 0.6])  # a classic controller pushes the cart to this sum's side
    net[0].weight.copy_(rule + 0.1 * torch.randn(32, 4)), net[0].bias.zero_(), net[2].bias.zero_()
    net[2].weight.copy_(torch.tensor([[-0.1], [0.1]]))
    save_file(net.state_dict(), weights := scratch.fresh(".safetensors"))

    def mean_return(eps: float) -> float:
        total, env = 0.0, gymnasium.make("CartPole-v1")
        for seed in range(episodes):
            observation, ends = env.reset(seed=seed)[0], [False]
            while not any(ends):
                x = torch.from_numpy(observation)[None]
                if eps:
                    scores = net(x.requires_grad_())
                    (slope,) = torch.autograd.grad(nn.functional.cross_entropy(scores, scores.argmax(1)), x)
                    x = x.detach() + eps * slope.sign()
                observation, reward, *ends, _ = env.step(int(net(x).argmax()))
                total += float(reward)
        return total / episodes

    words = ("--weights", weights, "--method", "fgsm", "--eps", eps, "--limit", episodes)
    call = partial(feint.attack, net, "gym:CartPole-v1", Linf(eps), attacks.FGSM(), limit=episodes)
    return Job(
        f"CartPole, {episodes}",
        lambda: (call().measures["Return"].attacked[0],),
        lambda: ["attack", f"{models.__file__}:policy", "gym:CartPole-v1", *words],
        lambda returns: f"return {returns[-1]:.0f}",
        {"a PyTorch loop": lambda: (mean_return(0), mean_return(eps))},
    )


FEATURES = {feature.__name__: feature for feature in (tables, text, speech, scenes, policies)}
