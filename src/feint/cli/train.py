"""`feint train`."""

from typing import Annotated, Literal

from typer import Option

import feint
from feint.cli import options, values
from feint.cli.output import say, show, stdout_to_stderr
from feint.core.errors import InputError


def train(
    model: options.Model,
    data: options.Data,
    out: Annotated[str, Option(metavar="DIR", help="For the model and its checkpoint. The same command resumes it.")],
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="pgd by default; `feint list` names them all. Combine with + or by repeating."),
    ] = None,
    eps: Annotated[str | None, Option(metavar="BUDGET", help="What to train against, such as 8/255.")] = None,
    norm: options.Norm = "linf",
    epochs: Annotated[int | None, Option(min=1, metavar="N", help="By default 10 to 60, by model and data.")] = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="Of the method's attack.")] = None,
    others: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Any setting of the method, such as beta=3. May repeat."),
    ] = None,
    test: Annotated[
        str | None, Option(metavar="DATA", help="For the closing evaluation, in place of the validation split.")
    ] = None,
    batch: Annotated[int | None, Option(min=1, metavar="N", help="The samples in a step, over all processes.")] = None,
    rate: Annotated[float | None, Option("--rate", "--lr", metavar="RATE", help="The highest learning rate.")] = None,
    decay: Annotated[float | None, Option(metavar="RATE", help="AdamW's weight decay.")] = None,
    warm_up: Annotated[
        float | None, Option(metavar="SHARE", help="The share of the run over which the budget grows.")
    ] = None,
    augment: Annotated[
        Literal["none", "shift", "flip"] | None, Option(help="By default, shift for images. flip mirrors them too.")
    ] = None,
    validation: Annotated[int | None, Option(min=1, metavar="N", help="Samples held out to choose the epoch.")] = None,
    precision: Annotated[Literal["mixed", "full"], Option(help="Of the passes that update the weights.")] = "mixed",
    boxes: Annotated[
        str | None, Option(metavar="FILE", help="Each sample's box, for methods that need one: .npy or CSV.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes fresh weights, the split and the batches.")] = 0,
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
) -> int:
    """Train a robust model, keep its best epoch, and evaluate it.

    The folder is then a MODEL for every command. Under torchrun, the processes share each batch.
    """
    budgets, loading = values.budgets(eps), values.loading(weights, bounds, mean, std, device)
    loading |= values.parse_model_options(weights_key, output_key, resize, crop)
    norms = values.norms(norm, budgets)
    if len(budgets) > len(norms):
        raise InputError("Training takes one budget, or one for each norm, such as --norm linf,l2 --eps 0.3,2.")
    settings = dict(map(values.setting, others or [])) | ({} if steps is None else {"steps": steps})
    with stdout_to_stderr():
        threats = values.threats(norms, budgets) if budgets else None
        trained = feint.train(
            model,
            data,
            threats[0] if isinstance(threats, list) else threats,
            feint.training.by_name(method or "pgd", settings),
            epochs=epochs,
            out=out,
            test=test,
            batch=batch,
            rate=rate,
            decay=decay,
            warm_up=warm_up,
            augment=augment,
            validation=validation,
            precision=precision,
            boxes=boxes,
            seed=seed,
            limit=limit,
            progress=True,
            **loading,
        )
    if trained.result is None:  # under torchrun, the first process speaks for all
        return 0
    show(trained, json)
    say(f"The model is in {out}")
    return int(trained.result.counts["error"] > 0)
