"""Results for people: in the terminal, as one HTML file, and as a picture.

Names load on first use, so that a command that only prints does not wait for Jinja and Pillow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint.report.page import render as render
    from feint.report.picture import gallery_picture as gallery_picture
    from feint.report.terminal import print_summary as print_summary

_HOMES = {"gallery_picture": "picture", "print_summary": "terminal", "render": "page"}

__all__ = ["gallery_picture", "print_summary", "render"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"feint.report.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'feint.report' has no attribute {name!r}")
