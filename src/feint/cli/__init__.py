"""The command line. Commands import the library only when they run, so that help and refusals are quick."""

from feint.cli.app import main

__all__ = ["main"]
