"""What the studies run on when they are given no model: the demo's, and a few that are trained on the spot."""

from dataclasses import replace
from typing import Any

from torch import nn

from feint import demo
from feint.core.fitting import Fit
from feint.core.progress import Progress
from feint.core.seeding import seeded
from feint.studies import Clever, Map, Study, Target

Named = tuple[str, nn.Module]


def cast(study: Study, accompanied: bool, progress: Progress) -> tuple[Study, Named, Any, list[Named]]:
    """The study with the demo's settings, its model, its data and, unless it is `accompanied`, its other models."""
    model, others = ("Plain CNN", demo.plain_model()), []
    if isinstance(study, Target) and study.source is None and study.target is None:
        study = replace(study, source=2, target=6)
    if isinstance(study, Clever):
        # Only on so small a network can exact distances be had in seconds.
        model = ("Tiny perceptron", _trained(16, progress))
        study = replace(study, prove=5) if study.prove is None and study.threat.norm != "L2" else study
    if study.comparative and not accompanied:
        if not isinstance(study, Map):
            others += [("Second CNN", _trained(None, progress)), ("Perceptron", _trained(128, progress))]
        others.append(("Robust CNN", demo.robust_model()))
    return study, model, demo.digits(), others


def _trained(hidden: int | None, progress: Progress) -> nn.Module:
    """A perceptron with so many `hidden` units, or else the demo's network from another start."""
    x, y = demo.digits("train")
    with seeded(seed=1):
        if hidden is None:
            net = demo.network()
        else:
            net = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), hidden), nn.ReLU(), nn.Linear(hidden, 10))
    fit = Fit(net.parameters(), len(x), epochs=4 if hidden is None else 10, batch=64, rate=5e-3, seed=1)
    fit.run(
        lambda step: nn.functional.cross_entropy(net(x[step.rows]), y[step.rows]),
        lambda stage, share: progress("Training a model", 0),
    )
    return net.eval()
