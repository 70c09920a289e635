"""The calls that write the fixtures, by name. Each takes `out=`, and runs with inputs/ as the working directory."""

from functools import partial

import feint

SEQUENTIAL, RESIDUAL, IMAGES = "classifiers.py:sequential", "classifiers.py:residual", "images.npz"
EPS = 12 / 255


def list_runs(run_format):
    """The runs that a version with this run format can write."""
    linf, attacks = feint.Linf(EPS), feint.attacks
    evaluate = partial(feint.evaluate, effort="quick", limit=8)
    attack = partial(feint.attack, limit=6)
    runs = {
        "evaluate": partial(evaluate, RESIDUAL, IMAGES, [feint.Linf(4 / 255), linf]),
        "attack": partial(attack, SEQUENTIAL, IMAGES, linf, attacks.PGD(steps=5), target=1),
    }
    if run_format >= 2:
        runs |= {
            "certify": partial(feint.certify, SEQUENTIAL, IMAGES, linf, limit=8),
            "smoothing": partial(feint.certify, SEQUENTIAL, IMAGES, feint.L2(0.1), sigma=0.1, draws=200, limit=6),
            "composite": partial(
                evaluate, SEQUENTIAL, IMAGES, feint.Union(linf, feint.Rotation(10, 1), feint.Patch(2))
            ),
        }
    if run_format >= 3:
        pgd, vision_threat = attacks.PGD(steps=3), feint.Linf(8 / 255)
        cartpole = "cartpole.py:policy", "cartpole.py:make_environment"
        runs |= {
            "no_budget": partial(evaluate, SEQUENTIAL, IMAGES, feint.L2()),
            "shards": partial(evaluate, RESIDUAL, IMAGES, linf, shards=3),
            "unfinished": partial(attack, RESIDUAL, IMAGES, linf, attacks.FGSM(), shards=3),
            "onnx": partial(attack, "classifier.onnx", IMAGES, linf, pgd),
            "defended": partial(attack, SEQUENTIAL, IMAGES, linf, pgd, defenses=["bitdepth:5"]),
            "transfer": partial(attack, SEQUENTIAL, IMAGES, linf, pgd, surrogates=[RESIDUAL]),
            "universal": partial(attack, SEQUENTIAL, IMAGES, linf, attacks.Universal(epochs=2), limit=12),
            "tables": partial(evaluate, "forest.py:forest", "rows.csv", feint.Features(0.5, frozen=["c"])),
            "text": partial(evaluate, "sentiment.py:classify", "texts.csv", feint.Edits(1)),
            "text_transformer": partial(evaluate, "hf:bert", "texts.csv", feint.Words(0.4, neighbours="model")),
            "speech": partial(feint.attack, "hf:wav2vec2", "clips", feint.Loudness(-20), pgd),
            "detection": partial(feint.attack, "vision.py:detector", "coco", vision_threat, pgd),
            "segmentation": partial(feint.attack, "vision.py:segmenter", "coco", vision_threat, pgd),
            "policies": partial(feint.attack, *cartpole, feint.Linf(0.4), attacks.FGSM(), limit=3, target=15),
        }
    return runs


def train_model(name, out):
    model = {"sequential": SEQUENTIAL, "residual": RESIDUAL}[name]
    return feint.train(model, IMAGES, feint.Linf(EPS), epochs=2, validation=8, mean=[0.1], std=[0.9], out=out)


def reprogram_model(out):
    method = feint.attacks.Reprogram(epochs=2, size=8, channels=1)
    return feint.reprogram(RESIDUAL, "small_images.npz", method, out=out)


def run_study(out):
    return feint.study(feint.studies.Noise(feint.Linf(EPS), draws=2), RESIDUAL, IMAGES, limit=6, out=out)


def play_tournament(rules, out):
    options = {"eps": 16 / 255} if rules == "nips2017" else {"queries": 30}
    return feint.tournament.play("entries.toml", IMAGES, rules=rules, limit=4, out=out, **options)
