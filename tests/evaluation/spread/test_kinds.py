"""Each kind of model goes to a worker, which has none of the files."""

import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from spreading import assert_same

import feint
from feint import attacks


def tables():
    import pandas as pd
    from sklearn.ensemble import RandomForestClassifier

    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 3)), columns=list("abc"))
    labels = np.where(frame.a > frame.b, "good", "bad")
    frame.assign(label=labels).to_csv("files/rows.csv", index=False)
    forest = RandomForestClassifier(3, random_state=0).fit(frame, labels)
    return partial(feint.certify, forest, "files/rows.csv", feint.Linf(1))


def text():
    Path("files/texts.csv").write_text("text,label\na good film,1\nso very bad,0\nbad and long,0\ngood good plot,1\n")

    def mood(texts):
        return torch.tensor([[0.5 + one.count("bad"), 1.0 * one.count("good")] for one in texts])

    return partial(feint.evaluate, mood, "files/texts.csv", feint.Edits(1), effort="quick")


def speech():
    import speaking
    from scipy.io import wavfile

    pair, lines = speaking.recogniser("recogniser"), ["file\ttranscript"]
    for number in range(3):
        wavfile.write(f"files/{number}.wav", speaking.RATE, speaking.clip(number))
        lines.append(f"{number}.wav\t{speaking.transcribe(pair, f'files/{number}.wav')}")
    Path("files/transcripts.tsv").write_text("\n".join(lines))
    return partial(feint.attack, pair, "files", feint.Loudness(-20), attacks.PGD(steps=2))


def scenes(model):
    import toy_scenes

    folder = toy_scenes.write_coco(Path("files"))
    return partial(feint.attack, getattr(toy_scenes, model)(), folder, feint.Linf(8 / 255), attacks.PGD(steps=3))


def policies():
    Path("files/pole.py").write_text(
        "import gymnasium, torch\n"
        "policy = torch.nn.Linear(4, 2, bias=False)\n"
        "policy.weight.data = torch.tensor([[0.0, 0.0, 0.0, 0.0], [0.1, 0.3, 2.0, 0.6]])\n"
        "def world():\n"
        "    return gymnasium.make('CartPole-v1', max_episode_steps=15)\n"
    )
    job = "files/pole.py:policy", "files/pole.py:world", feint.Linf(0.4), attacks.FGSM()
    return partial(feint.attack, *job, limit=3, target=15)


KINDS = {
    "tables": tables,
    "text": text,
    "speech": speech,
    "detector": partial(scenes, "Cells"),
    "segmenter": partial(scenes, "Colours"),
    "policies": policies,
}


@pytest.mark.parametrize("write", KINDS.values(), ids=KINDS)
def test_a_worker_gives_what_one_process_gives(write, in_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("files").mkdir()
    job = write()
    expected = job(device="cpu", shards=3)
    in_process.append(lambda _: shutil.rmtree("files"))
    result = job(device="cpu,cpu", shards=3)
    assert not Path("files").exists() and result.counts["error"] == 0
    assert result.robust_accuracy < result.clean_accuracy
    assert_same(result, expected)
    assert result.cost == expected.cost
