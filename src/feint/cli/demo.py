"""`feint demo`."""

from typing import Annotated

from typer import Option

from feint.cli.output import say


def demo(
    out: Annotated[str, Option(metavar="DIR", help="Where to write the picture and the report.")] = "feint-demo",
) -> None:
    """Evaluate a plain, an adversarially trained and a certified model on real digits, with no network."""
    from feint.demo.show import show

    picture, report = show(out)
    say(f"The examples are in {picture}, and the report is in {report}")
