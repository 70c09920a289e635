"""`feint evaluate` and `feint attack`."""

from typing import Annotated, Any, Literal

from typer import Option

import feint
from feint.cli import options, values
from feint.cli.execution import start_job
from feint.cli.output import conclude, show, stdout_to_stderr
from feint.core.errors import InputError

_OWN = "By default, the method's own."


def evaluate(
    model: options.AnyModel,
    data: options.AnyData,
    eps: Annotated[
        str | None,
        Option(
            metavar="BUDGET",
            help="Such as 8/255, or 2/255,4/255,8/255 for a curve. With none, finds each sample's smallest distance.",
        ),
    ] = None,
    norm: options.Norm = "linf",
    specs: options.Threats = None,
    effort: Annotated[Literal["quick", "standard", "thorough"], Option(help="How hard to search.")] = "standard",
    target: options.Target = None,
    suite: Annotated[
        Literal["autoattack", "autoattack-rand", "autoattack-plus"] | None,
        Option(help="Run this published protocol in place of feint's search."),
    ] = None,
    leaderboard: Annotated[
        bool,
        Option("--leaderboard", help="Take RobustBench's own samples of DATA. With --out, write robustbench.pt too."),
    ] = False,
    prove: options.Prove = None,
    seed: options.Seed = 0,
    limit: options.Limit = None,
    out: options.Out = None,
    json: options.Json = False,
    fail_under: options.FailUnder = None,
    allow_unreliable: options.AllowUnreliable = False,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    output_key: options.OutputKey = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    bounds: options.Bounds = None,
    mean: options.Mean = None,
    std: options.Std = None,
    defenses: options.Defenses = None,
    label: options.Label = None,
    text: options.Text = None,
    device: options.Devices = None,
    ray: options.Ray = None,
    shards: options.Shards = None,
    timeout: options.Timeout = None,
    max_queries: options.MaxQueries = None,
) -> int:
    """Find a model's accuracy under attack, with no setting to tune.

    Several norms with a budget each, such as --norm linf,l2 --eps 0.3,2, give the worst case over them.
    """
    budgets, loading = values.budgets(eps), values.loading(weights, bounds, mean, std, device)
    loading |= values.parse_model_options(weights_key, output_key, resize, crop)
    norms, threshold = values.norms(norm, budgets), values.threshold(fail_under, specs or budgets)
    with start_job(timeout, max_queries) as execution:
        result = feint.evaluate(
            model,
            data,
            values.threats(norms, budgets, specs),
            effort=effort,
            target=values.target(target),
            suite=suite,
            leaderboard=leaderboard,
            prove=prove,
            seed=seed,
            out=out,
            limit=limit,
            defenses=defenses or (),
            label=label,
            text=text,
            ray=ray,
            shards=shards,
            keep_examples=False,
            **execution,
            **loading,
        )
    return conclude(result, out, json, threshold, allow_unreliable)


def attack(
    model: options.AnyModel,
    data: options.AnyData,
    method: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Such as pgd (see `feint list`), or a fitted one's file. With --surrogate, transfer."
        ),
    ] = None,
    surrogates: Annotated[
        list[str] | None,
        Option(
            "--surrogate",
            metavar="MODEL",
            help="Make the examples on this model, or on a substitute[:QUERIES] learned from labels. May repeat.",
        ),
    ] = None,
    eps: Annotated[
        str | None,
        Option(metavar="BUDGET", help="Such as 8/255. Some methods can do without, and find the smallest."),
    ] = None,
    norm: options.Norm = "linf",
    specs: options.Threats = None,
    target: options.Target = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help=_OWN)] = None,
    step_size: Annotated[str | None, Option(metavar="SIZE", help=_OWN)] = None,
    restarts: Annotated[int | None, Option(min=1, metavar="N", help=_OWN)] = None,
    queries: Annotated[int | None, Option(min=1, metavar="N", help=_OWN)] = None,
    loss: Annotated[str | None, Option(metavar="NAME", help=f"ce, dlr or margin. {_OWN}")] = None,
    epochs: Annotated[int | None, Option(min=1, metavar="N", help=f"Of a fitted method. {_OWN}")] = None,
    fit_data: Annotated[
        str | None, Option(metavar="DATA", help="What a fitted method learns from. By default, half of DATA.")
    ] = None,
    others: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Any other setting of the method. May repeat."),
    ] = None,
    seed: options.Seed = 0,
    limit: options.Limit = None,
    out: options.Out = None,
    json: options.Json = False,
    fail_under: options.FailUnder = None,
    allow_unreliable: options.AllowUnreliable = False,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    output_key: options.OutputKey = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    bounds: options.Bounds = None,
    mean: options.Mean = None,
    std: options.Std = None,
    defenses: options.Defenses = None,
    label: options.Label = None,
    text: options.Text = None,
    device: options.Devices = None,
    ray: options.Ray = None,
    shards: options.Shards = None,
    timeout: options.Timeout = None,
    max_queries: options.MaxQueries = None,
) -> int:
    """Run one attack. With --out, 8-bit images come back as PNG files."""
    budgets, loading = values.budgets(eps), values.loading(weights, bounds, mean, std, device)
    loading |= values.parse_model_options(weights_key, output_key, resize, crop)
    sizes = values.numbers(step_size, "--step-size") or []
    if len(budgets) > 1 or len(sizes) > 1:
        raise InputError("An attack takes one budget and one step size. For a curve or a union, use feint evaluate.")
    flags = {
        "steps": steps,
        "step_size": sizes[0] if sizes else None,
        "restarts": restarts,
        "queries": queries,
        "loss": loss,
        "epochs": epochs,
    }
    settings = {name: value for name, value in flags.items() if value is not None}
    settings.update(map(values.setting, others or []))
    norms, threshold = values.norms(norm, budgets), values.threshold(fail_under, specs or budgets)
    if method is None and not surrogates:
        raise InputError("Give --method, such as pgd, or a --surrogate to make the examples on.")
    if method is not None and method.lower() == "reprogram":
        if timeout is not None or max_queries is not None:
            raise InputError("Reprogram is one fit, with no partial result. Leave out --timeout and --max-queries.")
        if budgets or specs or target or defenses or surrogates or fail_under is not None:
            raise InputError(
                "Reprogram has no threat. Leave out --eps, --threat, --target, --defense, --surrogate and --fail-under."
            )
        if label or text:
            raise InputError("Reprogram takes images, which have no columns. Leave out --label and --text.")
        if resize or crop:
            raise InputError("Reprogram places images in its own frame. Leave out --resize and --crop.")
        if ray or shards or "," in (device or ""):
            raise InputError("Reprogram is one fit, on one device. Leave out --ray and --shards, and name one.")
        with stdout_to_stderr():
            outcome = feint.reprogram(
                model,
                data,
                _method(method, settings),
                fit_data=fit_data,
                seed=seed,
                limit=limit,
                out=out,
                progress=True,
                **loading,
            )
        show(outcome, json)
        return 0
    with start_job(timeout, max_queries) as execution:
        result = feint.attack(
            model,
            data,
            values.threats(norms, budgets, specs),
            _method("transfer" if method is None else method, settings),
            surrogates=surrogates or (),
            fit_data=fit_data,
            target=values.target(target),
            seed=seed,
            out=out,
            limit=limit,
            defenses=defenses or (),
            label=label,
            text=text,
            ray=ray,
            shards=shards,
            keep_examples=False,
            **execution,
            **loading,
        )
    return conclude(result, out, json, threshold, allow_unreliable)


def _method(name: str, settings: dict[str, Any]) -> Any:
    if name.endswith(".safetensors"):
        if settings:
            raise InputError(f"{name} is fitted already, and is applied as it is. Leave out its settings.")
        return feint.attacks.load(name)
    return feint.attacks.methods.configured(name, settings)
