"""The contents of each stored format as JSON values.

The version that writes a fixture records these values, and the tests compute them again with the current version.
"""

import dataclasses
import hashlib
import json
import math
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

import feint
import feint.io

INPUTS = Path(__file__).with_name("inputs")
RESULT_ATTRIBUTES = """
    rows threats settings subject cost seconds checks notes gallery command adversarial measures samples counts rejected
    clean_accuracy robust_accuracy certified_accuracy median_radius confidence certified_by clean_interval
    robust_interval curve success_rate median_distance broken_by least_effort
""".split()  # noqa: SIM905
STANDINGS_ATTRIBUTES = """
    rules samples eps queries scores possible matrices uncounted clean_accuracy seconds incidents matches
""".split()  # noqa: SIM905
MAX_LISTED_ELEMENTS = 60


def to_json(value):
    """Convert `value` to JSON values. A large array is replaced by its dtype, shape and digest."""
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and value.size > MAX_LISTED_ELEMENTS:
        return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
    if isinstance(value, np.ndarray | np.generic):
        return to_json(value.tolist())
    if dataclasses.is_dataclass(value):
        return to_json({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if hasattr(value, "_asdict"):
        return to_json(value._asdict())
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items() if not callable(item)}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if hasattr(value, "columns"):
        return to_json(value.to_dict("list"))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def load_images():
    with np.load(INPUTS / "images.npz") as arrays:
        return torch.tensor(arrays["x"]) / 255, torch.tensor(arrays["y"])


def snapshot_run(path):
    result = feint.load(path)
    values = {name: to_json(getattr(result, name)) for name in RESULT_ATTRIBUTES if hasattr(result, name)}
    return values | {"threat_types": [type(threat).__name__ for threat in result.threats]}


def snapshot_trained_model(path):
    model, x = feint.io.load_model(str(path)), load_images()[0][:4]
    values = {name: getattr(model, name) for name in ("bounds", "mean", "std")}
    return to_json(values | {"weights": dict(model.net.state_dict()), "scores": model.bind(x)(x)})


def snapshot_fitted_attack(path):
    attack, x = feint.attacks.load(path), load_images()[0][:2]
    saved = attack.saved()
    values = {"type": type(attack).__name__, "settings": saved.settings, "tensors": dict(saved.tensors)}
    if not attack.minimal:  # a minimum-norm attack needs the model
        values["row_sums"] = attack.apply(x).sum(-1)
    return to_json(values)


def snapshot_fitted_defense(path):
    defense, x = feint.defenses.load(path), load_images()[0][:4]
    with torch.no_grad():
        scores = feint.defend(f"{INPUTS / 'classifiers.py'}:sequential", defense)(x)
    values = {"type": type(defense).__name__, "settings": defense.settings, "facts": defense.facts}
    return to_json(values | {"tensors": dict(defense.state_dict()), "scores": scores})


def snapshot_standings(standings):
    return {name: to_json(getattr(standings, name)) for name in STANDINGS_ATTRIBUTES}


def snapshot_exported_entry(path, environment):
    """Run the entry point of the entry in `path` as the NIPS 2017 rules do, with the variables in `environment`."""
    is_defense = json.loads((path / "metadata.json").read_text())["type"] == "defense"
    with TemporaryDirectory() as input_directory, TemporaryDirectory() as output_directory:
        for index, image in enumerate(load_images()[0][:4]):
            Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"{input_directory}/{index}.png")
        labels_path = Path(output_directory, "labels.csv")
        arguments = [labels_path] if is_defense else [output_directory, "16"]
        subprocess.run(["sh", path / "run.sh", input_directory, *arguments], env=environment, check=True)
        if is_defense:
            return sorted(labels_path.read_text().split())
        return [to_json(np.asarray(Image.open(file))) for file in sorted(Path(output_directory).glob("*.png"))]
