"""The `feint` command: its subcommands, and how it ends."""

import gc
import os
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import feint
from feint.cli import demo, fit, jobs, listing, proofs, runs, study, tournament, train
from feint.cli.output import say
from feint.core.errors import InputError, brief

# Plain help, because importing rich would double the time that it takes.
app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(demo.demo)
app.command()(jobs.evaluate)
app.command()(jobs.attack)
app.command()(proofs.certify)
app.command()(proofs.verify)
app.command()(train.train)
app.command()(fit.fit)
app.command()(tournament.tournament)
app.command()(study.study)
app.command()(runs.check)
app.command()(runs.compare)
app.command("list")(listing.methods)


def _version(asked: bool) -> None:
    if asked:
        print(f"feint {feint.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find out how robust a model really is."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its status: 0 done, 1 a figure fell short, 2 bad input, 130 interrupted."""
    if arguments is None:
        # The collector would walk PyTorch's objects again and again while it is imported.
        gc.set_threshold(100_000)
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = typer.main.get_command(app).main(words, "feint", standalone_mode=False) or 0
        sys.stdout.flush()
    except InputError as error:
        say(f"feint: {error}")
        return 2
    except OSError as error:
        if error.filename is not None:
            say(f"feint: Cannot use {error.filename} ({error.strerror}). Check the path and its permissions.")
            return 2
        say(f"feint: A read or write failed ({brief(error)}). Check the free space and where the output goes.")
        if arguments is None:
            # The interpreter flushes standard output at exit, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 2
    except MemoryError as error:
        say(f"feint: Out of memory ({brief(error)}). Check the sizes in the options, or give a smaller --limit.")
        return 2
    except typer.TyperException as error:
        message = error.format_message()
        if re.search(r"extra argument.*[( ]-?[\d.][\d./]*[, )]", message):
            message += ". Put commas and no spaces between an option's numbers, as in --mean 0.5,0.4,0.3."
        say(f"feint: {message}")
        return 2
    if status == 130:
        say("Interrupted. With --out, the same command resumes the run.")
    return status
