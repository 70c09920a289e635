"""What users call. The referee loads late, so that it and the entries' host import PyTorch at the same time."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from feint.core.errors import InputError
from feint.core.progress import Progress, listening
from feint.evaluation.spread.crew import open_crew
from feint.evaluation.spread.place import Devices, Place
from feint.tournament.entries import Location, Program, check_seed, located
from feint.tournament.parcels import unwrapped
from feint.tournament.references import libraries
from feint.tournament.rules import Rules
from feint.tournament.stage import open_stage
from feint.tournament.standings import Standings
from feint.tournament.submissions import Submissions, read_submissions


def play(
    submissions: Submissions,
    data: Any,
    eps: float | None = None,
    *,
    out: Location | None = None,
    rules: str = "nips2017",
    queries: int | None = None,
    time_limit: float | None = None,
    retry: bool = False,
    limit: int | None = None,
    seed: int = 0,
    device: Devices | None = None,
    ray: str | None = None,
    progress: bool | Progress = False,
) -> Standings:
    """Play every attack against every defense. Entries run as plain processes, with your rights.

    Args:
        submissions: A TOML file, a folder of 2017 folders, or `Attacker`s, `Defender`s and folders by name.
        data: Labelled images, in any form that `evaluate` takes.
        eps: The Linf budget, in whole grey levels, such as `16 / 255`. `nips2018` needs none.
        out: A folder for the matches, logs, tables and leaderboard. Only the matches that it lacks are played.
        rules: `nips2017`, or `nips2018` for the game of labels and distances.
        queries: Under `nips2018`, the limit for each image, if not 1,000.
        time_limit: The seconds that an entry has for 100 images, if not those of the rules.
        retry: Play again the stored matches in which an entry failed.
        limit: Use a random sample of this size.
        seed: Fixes that sample, and the targets where the data names none.
        device: Play a match at a time on each of these, such as `"cuda:0,cuda:1"`.
        ray: The address of a running Ray cluster to play on: a match to a CPU or, if the device is `cuda`, to a GPU.
        progress: True for a bar on standard error, or a function of the stage and the share done.
    """
    settings, roster = Rules.of(rules, eps, queries, time_limit), read_submissions(submissions)
    check_seed(seed)
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InputError(f"The limit must be a number of samples from 1 up, not {limit!r}.")
    if len({entry.track == "defense" for entry in roster.entries}) < 2:
        raise InputError("A tournament needs at least one attack and one defense. Add what is missing.")
    if settings.queries is not None:
        roster.entries = [*map(unwrapped, roster.entries)]
    with ExitStack() as stack:
        stage = stack.enter_context(open_stage(libraries(roster.entries)))
        crew = None if device is None and ray is None else stack.enter_context(open_crew(Place.of(device, ray)))
        scratch, listener = stack.enter_context(stage.scratch()), stack.enter_context(listening(progress))
        from feint.tournament.referee import hold

        folder = scratch if out is None else located(out).absolute()
        standings = hold(roster, data, settings, folder, stage, limit, seed, retry, listener, crew)
        listener("Done", 1.0)
    return standings


def export(submissions: Submissions, out: Location) -> list[Path]:
    """Write each of feint's own entries as a 2017 folder in `out`, and return the folders."""
    entries = [entry for entry in read_submissions(submissions).entries if not isinstance(entry.player, Program)]
    if not entries:
        raise InputError("There is nothing to export: give feint's own entries, as in a TOML file.")
    with open_stage(libraries(entries)) as stage:
        from feint.tournament.exporting import export_entries

        return export_entries(entries, located(out).absolute(), stage)
