"""Training, fitting, studies, tournaments, stored runs and the demo."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import material
import numpy as np

import feint
from features import Job, Scratch, models
from features.subjects import THREAT, Subject, still_right, subject
from feint import attacks, defenses

EPS = ("--eps", THREAT.eps)
_HELD_OUT = 16
_ENTRIES = """
[attacks.pgd]
method = "pgd"
surrogates = [{{ model = "{models}:convnet", weights = "{convnet}" }}]

[defenses.convnet]
model = "{models}:convnet"
weights = "{convnet}"

[defenses.resnet]
model = "{models}:resnet"
weights = "{resnet}"
defenses = ["bitdepth:3"]
"""


def train(scratch: Scratch, large: bool) -> Job:
    """One epoch of PGD training. feint's time includes its validation and its closing evaluation."""
    from training import BATCH, STEPS, art_epoch, fresh

    case, test = subject(scratch, "convnet", 4096 if large else 512, "train"), subject(scratch, "convnet", 500)
    options = {"epochs": 1, "batch": BATCH, "validation": _HELD_OUT}
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]

    def outcome(net: Any) -> str:
        result = feint.attack(net.eval(), test.data, THREAT, attacks.PGD(10))
        return still_right(replace(test, model=net), result)

    return Job(
        str(case),
        lambda: feint.train(fresh(models.convnet), case.data, THREAT, feint.training.PGD(steps=STEPS), **options).net,
        lambda: ["train", *case.files[:2], *EPS, "--steps", STEPS, *flags, "--out", scratch.fresh()],
        outcome,
        {"ART": lambda: art_epoch(fresh(models.convnet), case.x, case.y, THREAT.eps, "pgd")},
    )


def fit(scratch: Scratch, large: bool) -> Job:
    case = subject(scratch, "convnet", 2000 if large else 300, "train")
    return Job(
        f"MagNet, {case}",
        lambda: defenses.MagNet().fit(case.model, case.data, THREAT, epochs=1),
        lambda: ["fit", "magnet", *case.files, *EPS, "--epochs", 1, "--out", scratch.fresh(".safetensors")],
        lambda detector: f"AUC {detector.calibration.auc:.2f}",
    )


def study(scratch: Scratch, large: bool) -> Job:
    """CLEVER, from 20 batches of 20 points."""
    import studies

    case = subject(scratch, "convnet", 8 if large else 2)
    right = material.correct(case.model, case.x, case.y)
    known = replace(case, x=case.x[right], y=case.y[right], threat=feint.L2(3))
    settings = [word for setting in ("batches=20", "points=20", "compare=false") for word in ("--set", setting)]
    return Job(
        f"CLEVER, {case}",
        partial(studies.ours, known, 20, 20),
        lambda: ["study", "clever", *case.files, "--norm", "l2", "--eps", 3, *settings, "--out", scratch.fresh()],
        lambda estimates: f"median {np.median(estimates):.3g}",
        {"ART": partial(studies.theirs, known, 20, 20)},
    )


def tournament(scratch: Scratch, large: bool) -> Job:
    case, other = subject(scratch, "convnet", 500 if large else 10), subject(scratch, "resnet", 1)
    files = {"models": Path(models.__file__), "convnet": case.files[-1], "resnet": other.files[-1]}
    entries = scratch.fresh(".toml")
    entries.write_text(_ENTRIES.format(**{name: path.as_posix() for name, path in files.items()}))
    return Job(
        f"3 entries, {len(case.x)}",
        partial(feint.tournament.play, entries, case.data, 16 / 255),
        lambda: ["tournament", entries, case.files[1], "--eps", "16/255", "--out", scratch.fresh()],
        lambda standings: f"{standings.to_dict()['matches']} matches",
    )


def _storing(case: Subject, out: Path) -> list[object]:
    return ["attack", *case.files, "--method", "fgsm", *EPS, "--out", out]


def _store(case: Subject, out: Path) -> feint.Result:
    return feint.attack(*case.files[:2], THREAT, attacks.FGSM(), weights=case.files[-1], out=out)


@cache
def _stored(scratch: Scratch, large: bool, name: str = "convnet") -> tuple[Subject, Path]:
    case, out = subject(scratch, name, 5000 if large else 10), scratch.fresh()
    _store(case, out)
    return case, out


def store(scratch: Scratch, large: bool) -> Job:
    """FGSM into a folder, with its PNG files and its report."""
    case = subject(scratch, "convnet", 5000 if large else 10)
    return Job(
        str(case),
        lambda: _store(case, scratch.fresh()),
        lambda: _storing(case, scratch.fresh()),
        partial(still_right, case),
    )


def check(scratch: Scratch, large: bool) -> Job:
    case, run = _stored(scratch, large)
    return Job(
        str(case),
        partial(feint.check, run, trust_code=True),
        lambda: ["check", run, "--trust-code"],
        lambda audit: "passes" if audit.passed else "fails",
    )


def compare(scratch: Scratch, large: bool) -> Job:
    (case, old), (_, new) = _stored(scratch, large), _stored(scratch, large, "resnet")
    return Job(
        f"two runs of {len(case.x):,}",
        lambda: feint.compare(old, new).to_dict(),
        lambda: ["compare", old, new],
        lambda comparison: "",
    )


def report(scratch: Scratch, large: bool) -> Job:
    """The command finds a run that lacks only its report."""
    from feint.report import render

    case, run = _stored(scratch, large)

    def command() -> list[object]:
        (run / "report.html").unlink()
        return _storing(case, run)

    return Job(str(case), lambda: render(feint.load(run)), command, lambda page: f"{len(page) // 1000} kB")


def demo(scratch: Scratch, large: bool) -> Job | None:
    from feint.demo.show import show

    def call() -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            show(scratch.fresh())

    return Job("its own", call, lambda: ["demo", "--out", scratch.fresh()], lambda nothing: "") if large else None


FEATURES = {
    feature.__name__: feature for feature in (train, fit, study, tournament, store, check, compare, report, demo)
}
