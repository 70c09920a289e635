"""`feint tournament`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import feint
from feint.cli import options, values
from feint.cli.output import say, show, stdout_to_stderr
from feint.core.errors import InputError
from feint.core.text import printable


def tournament(
    submissions: Annotated[
        str, Argument(metavar="SUBMISSIONS", help="A TOML file of entries, or a folder of entries in the 2017 format.")
    ],
    data: Annotated[
        str | None, Argument(metavar="DATA", help="Labelled images: a folder, an .npz or idx file, or a data set.")
    ] = None,
    eps: Annotated[str | None, Option(metavar="BUDGET", help="In Linf and whole grey levels, such as 16/255.")] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Store the matches, tables and leaderboard here. It plays what is new.")
    ] = None,
    rules: Annotated[
        Literal["nips2017", "nips2018"], Option(help="Images within a budget, or label queries and distances.")
    ] = "nips2017",
    queries: Annotated[
        int | None, Option(min=1, metavar="N", help="Under nips2018, the limit for each image, if not 1000.")
    ] = None,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For 100 images. By default 500, or 9000 under nips2018.")
    ] = None,
    retry: Annotated[bool, Option("--retry", help="Play again the stored matches in which an entry failed.")] = False,
    export: Annotated[
        str | None, Option(metavar="DIR", help="Do not play: write feint's own entries here as 2017 folders.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes --limit, and targets if DATA names none.")] = 0,
    limit: options.Limit = None,
    device: Annotated[
        str | None, Option(metavar="NAMES", help="Play a match at a time on each, such as cuda:0,cuda:1 or cpu,cpu.")
    ] = None,
    ray: options.Ray = None,
    json: options.Json = False,
) -> None:
    """Play every attack against every defense, and rank them.

    Entries run as local processes with your rights. The container that a folder names is not used.
    """
    if export is not None:
        playing = (data, eps, out, queries, time_limit, limit, device, ray)
        if any(value is not None for value in playing) or rules != "nips2017" or retry or seed or json:
            raise InputError("--export plays nothing. Leave out DATA and every other option.")
        print(*(printable(str(folder)) for folder in feint.tournament.export(submissions, export)), sep="\n")
        return
    budgets = values.budgets(eps)
    if data is None or out is None or len(budgets) > 1:
        raise InputError("A tournament takes DATA, a folder as --out, and at most one budget, such as --eps 16/255.")
    with stdout_to_stderr():
        standings = feint.tournament.play(
            submissions,
            data,
            budgets[0] if budgets else None,
            out=out,
            rules=rules,
            queries=queries,
            time_limit=time_limit,
            retry=retry,
            limit=limit,
            seed=seed,
            device=device,
            ray=ray,
            progress=True,
        )
    show(standings, json)
    say(f"The leaderboard is in {Path(out) / 'leaderboard.html'}")
