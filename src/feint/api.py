"""The jobs that users call."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from feint import io
from feint.attacks import Fitted
from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.limits import Limits, enforce_limits
from feint.core.outputs import OutputKey
from feint.core.process_lock import lock_process_state
from feint.core.progress import Progress, listening, report_deadline
from feint.core.result import Result
from feint.core.threat import Bounds, Threat
from feint.evaluation.arguments import Location, Numbers
from feint.evaluation.fitted import fitted_job
from feint.evaluation.job import Job, Solving
from feint.evaluation.request import Request
from feint.evaluation.spread.place import Devices, Place
from feint.io.card import Size
from feint.io.leaderboard import resolve_leaderboard_data
from feint.io.targets import Target
from feint.proofs.smoothing import Smoothing


@lock_process_state()
def evaluate(
    model: Any,
    data: Any,
    threat: Threat | Sequence[Threat],
    *,
    effort: str = "standard",
    target: Target | None = None,
    suite: str | None = None,
    leaderboard: bool = False,
    prove: float | None = None,
    seed: int = 0,
    out: Location | None = None,
    device: Devices | None = None,
    ray: str | None = None,
    shards: int | None = None,
    limit: int | None = None,
    weights: Location | None = None,
    weights_key: str | None = None,
    output_key: OutputKey | None = None,
    resize: int | Size | None = None,
    crop: int | Size | None = None,
    bounds: Bounds | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    defenses: Sequence[Location] = (),
    label: str | None = None,
    text: str | None = None,
    timeout: float | None = None,
    max_queries: int | None = None,
    progress: bool | Progress = False,
    keep_examples: bool = True,
) -> Result:
    """Find the accuracy of `model` under attack, with no setting to tune.

    Args:
        model: A module, a function of a batch, a `feint.Model`, or a name such as `file.py:net`. It classifies
            arrays, table rows (a scikit-learn estimator will do) or text, or is a speech recogniser, a detector, a
            segmenter or a policy.
        data: `(x, y)`, a Dataset, a DataLoader, a DataFrame or a path. For a policy, an environment.
        threat: Such as `feint.Linf(8 / 255)`. A list in one norm shares the work and gives a curve.
            With no budget, it finds each sample's smallest distance. There are also `feint.Rotation`, `Flow`, `Patch`,
            `BlindSpot` and `Physical`, and `feint.Union` takes the worst case over threats.
            Tables also have `feint.Features`, text has `Words` and `Edits`, and speech has `Loudness`.
        effort: `quick`, `standard` or `thorough`.
        target: A class number or name to aim for, or one for each sample. For speech, a phrase. For a policy, the
            return with which an episode passes.
        suite: `autoattack`, `autoattack-rand` or `autoattack-plus`, to run that protocol in place of feint's.
        leaderboard: Take RobustBench's own samples of `data`, which is `torchvision:CIFAR10`, `torchvision:CIFAR100`
            or ImageNet's directory. With `out`, the run writes `robustbench.pt`, an external evaluation's tensor.
        prove: The seconds of branch and bound for each sample that is neither broken nor certified.
        seed: Fixes the search, and the samples that `limit` takes.
        out: A folder for the run and its report. The same call resumes it if it was cut short.
        device: Where to run the model, if not where it is. Several, as in `"cuda:0,cuda:1"`, share the shards.
        ray: The address of a running Ray cluster to spread the shards over: on its GPUs, if the device is `cuda`.
        shards: Cut the samples into at least this many, so that a small job has work for every device.
        limit: Use a random sample of this size or, for a policy, so many episodes.
        weights: A file of weights for the model.
        weights_key: The key of one state dict in that file, if several fit.
        output_key: The index or name of the output that holds the scores, as in `feint.Model`.
        resize: Resize images to this shorter side, or (height, width), as the model's training did.
        crop: Then take a central crop of this size.
        bounds: The range of the inputs, if not (0, 1).
        mean: What to subtract from the inputs before the model sees them. Budgets come before that.
        std: What to divide them by.
        defenses: Names such as `jpeg:75`, or files of fitted defenses, to put in front of the model.
        label: In a table, the column of the labels, if its name does not give it away.
        text: Likewise, the column of the text.
        timeout: Seconds for the whole call. A run that it cuts short reports on a random subset of the samples whose
            search is complete, and has a `cutoff`. With `out`, the same call continues it.
        max_queries: The most samples that this call may pass forward through the model, set-up included. Likewise.
        progress: True for a bar on standard error, or a function of the stage and the share done.
        keep_examples: Without `out`, whether to keep `result.adversarial`: in memory or, past 1 GiB, in a file.
    """
    data = resolve_leaderboard_data(data) if leaderboard else data
    request = Request(model, data, weights, bounds, mean, std, None, limit, seed, out, defenses, label=label, text=text)
    request = replace(request, weights_key=weights_key, output_key=output_key, resize=resize, crop=crop)
    limits = Limits(timeout, max_queries)
    with _running(request, threat, device, ray, shards, limits, progress, keep_examples) as (request, run):
        return run(request.evaluation(threat, effort, target, suite, None, prove))


@lock_process_state()
def certify(
    model: Any,
    data: Any,
    threat: Threat | Sequence[Threat],
    *,
    method: str | None = None,
    prove: float | None = None,
    real_arithmetic: bool = False,
    sigma: float | None = None,
    draws: int | None = None,
    alpha: float | None = None,
    effort: str = "standard",
    seed: int = 0,
    out: Location | None = None,
    device: Devices | None = None,
    ray: str | None = None,
    shards: int | None = None,
    limit: int | None = None,
    weights: Location | None = None,
    weights_key: str | None = None,
    output_key: OutputKey | None = None,
    resize: int | Size | None = None,
    crop: int | Size | None = None,
    bounds: Bounds | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    label: str | None = None,
    timeout: float | None = None,
    max_queries: int | None = None,
    progress: bool | Progress = False,
    keep_examples: bool = True,
) -> Result:
    """Bracket the robust accuracy: proofs give `certified_accuracy`, and attacks `robust_accuracy`.

    With no budget it brackets each sample's smallest distance, from `rows.proved` to `rows.distance`. Arguments that
    are not listed here are those of `evaluate`.

    Args:
        threat: In Linf, L2 or L1.
        method: The tightest to try on what cheaper ones leave undecided: `ibp`, `crown-ibp`, `wong-kolter`,
            `crown`, `alpha-crown` (the default), `lipschitz` or `milp`. Or `smoothing`, which `sigma` implies.
        real_arithmetic: Assume that the model's sums are exact, as most other verifiers do.
        sigma: Certify the model's vote under Gaussian noise of this size, statistically. No attack runs then.
        draws: Of that noise, for each sample: 100,000 by default. With a budget, it stops once that is decided.
        alpha: The chance that one such certificate is wrong: 0.001 by default.
    """
    request = Request(model, data, weights, bounds, mean, std, None, limit, seed, out, label=label)
    request = replace(request, weights_key=weights_key, output_key=output_key, resize=resize, crop=crop)
    given = {name: value for name, value in (("draws", draws), ("alpha", alpha)) if value is not None}
    smooths = sigma is not None or method == "smoothing" or bool(given)
    if smooths and (method not in (None, "smoothing") or prove is not None or effort != "standard" or real_arithmetic):
        raise InputError(
            "sigma, draws and alpha are for smoothing, which takes no other method, prove or effort, "
            "and no real_arithmetic."
        )
    limits = Limits(timeout, max_queries)
    with _running(request, threat, device, ray, shards, limits, progress, keep_examples) as (request, run):
        if smooths:
            return run(request.smoothing(threat, Smoothing(sigma, **given)))  # type: ignore[arg-type]
        return run(request.evaluation(threat, effort, None, None, method or "alpha-crown", prove, real_arithmetic))


@lock_process_state()
def attack(
    model: Any,
    data: Any,
    threat: Threat,
    attack: Attack | Location,
    *,
    surrogates: Sequence[Any] = (),
    fit_data: Any = None,
    target: Target | None = None,
    seed: int = 0,
    out: Location | None = None,
    device: Devices | None = None,
    ray: str | None = None,
    shards: int | None = None,
    limit: int | None = None,
    weights: Location | None = None,
    weights_key: str | None = None,
    output_key: OutputKey | None = None,
    resize: int | Size | None = None,
    crop: int | Size | None = None,
    bounds: Bounds | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    defenses: Sequence[Location] = (),
    label: str | None = None,
    text: str | None = None,
    timeout: float | None = None,
    max_queries: int | None = None,
    progress: bool | Progress = False,
    keep_examples: bool = True,
) -> Result:
    """Run one attack, such as `feint.attacks.PGD(steps=40)`, on every sample.

    A fitted method such as `Universal()` learns from `fit_data`, or else from half of `data`, and is scored on other
    samples. One that is fitted already, or its file, is applied as it is.

    With `surrogates`, which are models in any form or a `feint.attacks.Substitute()`, the examples are made on those
    and only scored on `model`.

    With `out`, the examples of 8-bit images are written as PNG files too. The other arguments are those of `evaluate`.
    """
    request = Request(model, data, weights, bounds, mean, std, None, limit, seed, out, defenses, label=label, text=text)
    request = replace(request, weights_key=weights_key, output_key=output_key, resize=resize, crop=crop)
    limits = Limits(timeout, max_queries)
    with _running(request, threat, device, ray, shards, limits, progress, keep_examples) as (request, run):
        if isinstance(attack, Fitted | os.PathLike) or (isinstance(attack, str) and attack.endswith(".safetensors")):
            if not isinstance(surrogates, Sequence) or surrogates:
                raise InputError(
                    "A fitted attack takes no surrogate. Fit it on that model, and apply its file to this one."
                )
            result = run(job := fitted_job(replace(request, fit_data=fit_data), threat, attack, target))
            result.fitted = job.ready()
            return result
        if fit_data is not None:
            raise InputError("Only a fitted attack, such as Universal, has a use for data to fit on. Leave that out.")
        return run(request.attack(threat, attack, target, surrogates))


@contextmanager
def _running(
    request: Request,
    threat: Any,
    device: Any,
    ray: Any,
    shards: int | None,
    limits: Limits,
    progress: bool | Progress,
    keep_examples: bool,
) -> Iterator[tuple[Request, Callable[[Job], Result]]]:
    """The request in its place, and what runs its job there. A cluster is reached before anything is loaded."""
    place = Place.of(device, ray)
    request = replace(request, device=place.home, place=place, shards=shards)
    with enforce_limits(limits), listening(progress) as listener:
        if limits.timeout is not None:
            report_deadline(limits.start_time + limits.timeout)
        first_threat = threat[0] if isinstance(threat, Sequence) and threat else threat
        model = io.qualify_model_name(request.model, request.data, getattr(first_threat, "norm", None))
        request = replace(request, model=model)
        run = partial(_run, out=request.out, listener=listener, keep_examples=keep_examples)
        if not place.spread:
            yield request, lambda job: run(job, job.outcomes)
            return
        from feint.evaluation.spread.crew import open_crew
        from feint.evaluation.spread.shards import outcomes

        with open_crew(place) as crew:
            yield request, lambda job: run(job, partial(outcomes, crew, job))


def _run(job: Job, solving: Solving, out: Location | None, listener: Progress, keep_examples: bool) -> Result:
    if out is None:
        result = job.run(listener, keep_examples, solving)
    else:
        # Storing and showing need libraries that a job in memory should not wait for.
        from feint.evaluation.runs.writer import store
        from feint.report import render

        result = store(job, out, listener, render, solving)
    listener("Done", 1.0)
    return result
