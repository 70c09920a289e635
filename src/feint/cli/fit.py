"""`feint fit`."""

from typing import Annotated

from typer import Argument, Option

from feint.cli import options, values
from feint.cli.output import say, show, stdout_to_stderr
from feint.core.errors import InputError


def fit(
    defense: Annotated[
        str, Argument(metavar="DEFENSE", help="Such as magnet or lid:false_positive_rate=0.01. See `feint list`.")
    ],
    model: options.Model,
    data: options.Data,
    out: Annotated[str, Option(metavar="FILE", help="A new file for the fitted defense, to give to --defense.")],
    eps: Annotated[
        str | None, Option(metavar="BUDGET", help="Of the attacks that it learns from, such as 8/255.")
    ] = None,
    norm: Annotated[str, Option(metavar="NAME", help="The norm of the budget: linf, l2 or l1.")] = "linf",
    epochs: Annotated[int | None, Option(min=1, metavar="N", help="By default 1, or more on little data.")] = None,
    held_out: Annotated[
        str | None, Option(metavar="DATA", help="Clean data to calibrate a detector on. By default, a part of DATA.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes the first weights, the split and the batches.")] = 0,
    limit: options.Limit = None,
    json: options.Json = False,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    output_key: options.OutputKey = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    bounds: options.Bounds = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = None,
) -> None:
    """Fit a denoiser, a generator or a detector for a model.

    A detector's ROC curve goes in a page beside the file.
    """
    budgets, loading = values.budgets(eps), values.loading(weights, bounds, mean, std, device)
    loading |= values.parse_model_options(weights_key, output_key, resize, crop)
    norms = values.norms(norm, budgets)
    if len(budgets) > 1:
        raise InputError("A defense is fitted for one budget, such as --eps 8/255.")
    with stdout_to_stderr():
        from feint.io.paths import at_home
        from feint.report.delivery import Delivery

        delivery = Delivery.of(defense, at_home(out))
        delivery.defense.fit(
            model,
            data,
            values.threats(norms, budgets)[0] if budgets else None,
            epochs=epochs,
            held_out=held_out,
            seed=seed,
            limit=limit,
            progress=True,
            **loading,
        )
        delivery.write()
    show(delivery, json)
    say(f"Find out what it is worth with feint evaluate --defense {out}")
