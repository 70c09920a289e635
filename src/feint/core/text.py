"""Names and numbers as text that is safe to show."""

import unicodedata

_JOINERS = "\u200c\u200d"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file name cannot drive a terminal."""
    return "".join(c if _harmless(c) else c.encode("unicode_escape").decode() for c in text)


def _harmless(character: str) -> bool:
    """Python calls other spaces and the joiners unprintable, but everyday names have them."""
    return character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs"


def cell(text: str) -> str:
    """`text` for a CSV file. A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return printable("'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text)


def percent(share: float, samples: int) -> str:
    """A share with enough digits to tell one sample from the next, up to 10,000 of them."""
    return f"{share:.2%}" if samples > 1000 else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
