"""`feint study`."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import feint
from feint.cli import options, values
from feint.cli.output import say, show, stdout_to_stderr

_OWN = "By default, the study's own."


def study(
    name: Annotated[
        Literal["target", "grid", "transfer", "noise", "clever", "subspace", "map"], Argument(metavar="NAME")
    ],
    model: Annotated[str | None, Argument(metavar="MODEL", help="As for evaluate. By default, the demo's.")] = None,
    data: Annotated[str | None, Argument(metavar="DATA", help="As for evaluate. By default, its digits.")] = None,
    others: Annotated[
        list[str] | None,
        Option("--other", metavar="MODEL", help="A model to compare with, in transfer, subspace and map. May repeat."),
    ] = None,
    eps: Annotated[
        str | None,
        Option(metavar="BUDGET", help="Such as 8/255, or a list for grid. By default, one that suits the model."),
    ] = None,
    norm: Annotated[str | None, Option(metavar="NAME", help="linf, or l2, which subspace takes by default.")] = None,
    source: Annotated[str | None, Option(metavar="CLASS", help="The class that target sets out from.")] = None,
    target: Annotated[str | None, Option(metavar="CLASS", help="The class that target or grid aims for.")] = None,
    method: Annotated[str | None, Option(metavar="NAME", help=f"The attack of grid, transfer or noise. {_OWN}")] = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help=f"Of that attack. {_OWN}")] = None,
    step_sizes: Annotated[str | None, Option(metavar="A,B,C", help="The columns of grid.")] = None,
    queries: Annotated[int | None, Option(min=1, metavar="N", help=f"For attacks with no gradients. {_OWN}")] = None,
    prove: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="In clever, the time for each sample's exact distance.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Any other setting of the study or its attack. May repeat."),
    ] = None,
    seed: options.Seed = 0,
    limit: Annotated[int | None, Option(min=1, metavar="N", help=f"The size of the random sample. {_OWN}")] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Where to write. By default, a new folder such as study-noise.")
    ] = None,
    json: options.Json = False,
    weights: options.Weights = None,
    bounds: options.Bounds = None,
    mean: options.Mean = None,
    std: options.Std = None,
    defenses: options.Defenses = None,
    device: options.Device = None,
) -> int:
    """Run an experiment that ends in a table and a plot. NAME is one of these:

    \b
    target    The smallest budget that turns one class into another
    grid      An attack's success by budget and step size
    transfer  Which model's examples fool which
    noise     An attack beside random noise and other samples' perturbations
    clever    CLEVER's estimate beside certified, exact and attacked distances
    subspace  How many orthogonal directions fool the model, and transfer
    map       The classes on a plane through an input, and input gradients
    """
    budgets, loading = values.budgets(eps), values.loading(weights, bounds, mean, std, device)
    sizes = values.numbers(step_sizes, "--step-sizes")
    flags = {
        "source": source,
        "target": target,
        "steps": steps,
        "step_sizes": sizes,
        "queries": queries,
        "prove": prove,
    }
    given: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    given.update(map(values.setting, settings or []))
    ball = None if norm is None else values.norms(norm, [])[0]
    folder = _new_folder(name) if out is None else Path(out)

    from feint.studies.choosing import configured

    with stdout_to_stderr():
        findings = feint.study(
            configured(name, ball, budgets, method, given),
            model,
            data,
            others=others or (),
            seed=seed,
            out=folder,
            limit=limit,
            defenses=defenses or (),
            progress=True,
            **loading,
        )
    show(findings, json)
    say(f"The tables and the plot are in {folder}, and the report is in {folder / 'report.html'}")
    return int(findings.failed)


def _new_folder(name: str) -> Path:
    folders = (Path(f"study-{name}" if count == 1 else f"study-{name}-{count}") for count in itertools.count(1))
    return next(folder for folder in folders if not (folder.is_file() or any(folder.glob("[!.]*"))))
