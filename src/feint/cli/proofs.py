"""`feint certify` and `feint verify`."""

import time
from typing import Annotated, Literal

from typer import Argument, Option

import feint
from feint.cli import options, values
from feint.cli.execution import start_job
from feint.cli.output import check_threshold, conclude, show, stdout_to_stderr
from feint.core.errors import InputError
from feint.core.text import percent

_TO_FINISH = 1.2
"""The seconds that Python takes to start before a command does, and to end after it."""


def certify(
    model: options.ProvableModel,
    data: options.ProvableData,
    eps: Annotated[
        str | None,
        Option(metavar="BUDGET", help="Such as 2/255, or 1/255,2/255 for a curve. With none, each sample's radius."),
    ] = None,
    norm: Annotated[
        str | None, Option(metavar="NAME", help="linf, l2 or l1. By default linf, and l2 for smoothing.")
    ] = None,
    specs: options.Threats = None,
    method: Annotated[
        Literal["ibp", "crown-ibp", "wong-kolter", "crown", "alpha-crown", "lipschitz", "milp", "smoothing"] | None,
        Option(help="The tightest to try. By default alpha-crown, or smoothing with --sigma."),
    ] = None,
    prove: options.Prove = None,
    real_arithmetic: Annotated[
        bool, Option("--real-arithmetic", help="Assume that the model's sums are exact, as most other verifiers do.")
    ] = False,
    sigma: Annotated[
        float | None, Option(metavar="SIZE", help="Certify the model's vote under Gaussian noise of this size.")
    ] = None,
    draws: Annotated[
        int | None, Option(min=1, metavar="N", help="Of that noise, a sample. By default 100,000.")
    ] = None,
    alpha: Annotated[
        float | None, Option(metavar="CHANCE", help="That such a certificate is wrong. By default 0.001.")
    ] = None,
    effort: Annotated[Literal["quick", "standard", "thorough"], Option(help="How hard to attack.")] = "standard",
    seed: options.Seed = 0,
    limit: options.Limit = None,
    out: options.Out = None,
    json: options.Json = False,
    fail_under: Annotated[
        float | None, Option(metavar="SHARE", help="Exit with 1 if the certified accuracy is below this, such as 0.4.")
    ] = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    output_key: options.OutputKey = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    bounds: options.Bounds = None,
    mean: options.Mean = None,
    std: options.Std = None,
    label: options.Label = None,
    device: options.Devices = None,
    ray: options.Ray = None,
    shards: options.Shards = None,
    timeout: options.Timeout = None,
    max_queries: options.MaxQueries = None,
) -> int:
    """Bracket a model's robust accuracy: proofs from below, and attacks from above."""
    budgets, loading = values.budgets(eps), values.loading(weights, bounds, mean, std, device)
    loading |= values.parse_model_options(weights_key, output_key, resize, crop)
    norm = norm or ("linf" if sigma is None else "l2")
    norms, threshold = values.norms(norm, budgets), values.threshold(fail_under, specs or budgets)
    with start_job(timeout, max_queries) as execution:
        result = feint.certify(
            model,
            data,
            values.threats(norms, budgets, specs),
            label=label,
            method=method,
            prove=prove,
            real_arithmetic=real_arithmetic,
            sigma=sigma,
            draws=draws,
            alpha=alpha,
            effort=effort,
            seed=seed,
            out=out,
            limit=limit,
            ray=ray,
            shards=shards,
            keep_examples=False,
            **execution,
            **loading,
        )
    status = conclude(result, out, json, 0)
    shown = percent(result.certified_accuracy, result.samples)
    return int(not check_threshold(result, "certified accuracy", result.certified_accuracy, shown, threshold)) or status


def verify(
    network: Annotated[str, Argument(metavar="NET.onnx", help="The network.")],
    spec: Annotated[str, Argument(metavar="PROPERTY.vnnlib", help="Limits on its inputs, and the unsafe outputs.")],
    timeout: Annotated[float, Option(metavar="SECONDS", help="Answer unknown after this long.")] = 300,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes the search for a counterexample.")] = 0,
    json: options.Json = False,
) -> None:
    """Decide a VNN-LIB property. The first line is sat (a counterexample follows), unsat or unknown."""
    started = time.monotonic()
    if not timeout > 0:
        raise InputError(f"--timeout takes a number of seconds above 0, not {timeout:g}.")
    with stdout_to_stderr():
        decide = feint.verify  # this imports PyTorch, which counts towards the limit
        left = timeout - _TO_FINISH - (time.monotonic() - started)
        verdict = decide(network, spec, timeout=max(left, 1e-3), seed=seed)
    show(verdict, json)
