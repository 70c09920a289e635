"""The two CSV files of the 2017 protocol: lines of `name.png,label`, with labels counted from 1."""

import re
from collections.abc import Mapping
from pathlib import Path

TARGETS = "target_class.csv"
NO_CLASS = -1
"""The class of an image that a defense rejects, which is written as 0."""

# Entries write these files in their own ways, and one bad line must not cost them the others.
_LINE = re.compile(
    r"""[\s"']*+ (?P<name>[^,;\t|"']{1,1024}?) ["']? \ ? (?P<gap>[,;\t| ]) \ {0,8} (?P<rest>
    (?P<quote>["']?) (?P<label>[-+]?\d{1,9} (?:\.\d*+)? (?:[eE][-+]?0?\d)?) (?P=quote)
    \ *+ (?:(?:[;\t|]|(?P=gap)).*)?)""",
    re.VERBOSE,
)
_THOUSANDS = re.compile(r"""["']?\+?[1-9]\d?[.,]\d{3}(?![\deE.])""")


def write_labels(path: Path, classes: Mapping[str, int]) -> None:
    path.write_text("".join(f"{name},{number + 1}\n" for name, number in classes.items()), encoding="utf-8")


def read_labels(content: bytes) -> dict[str, int]:
    """Each class, counted from 0, by the `stem` of its file. As in 2017, the last line for a file stands.

    `1.000` and `1,000` may be a thousand, or 1 with decimals or with another column. Such a line gives no label,
    unless another has the same form and only one reading.
    """
    lines = [line for line in map(_LINE.fullmatch, _lines(content)) if line and float(line["label"]).is_integer()]
    settled = {_form(line) for line in lines if not _THOUSANDS.match(line["rest"])}
    last = {stem(line["name"]): line for line in lines}
    return {name: int(float(line["label"])) - 1 for name, line in last.items() if _form(line) in settled}


def why_absent(content: bytes, name: str) -> str:
    """Why `read_labels` has no label for `name`."""
    if mentions := [line for line in _lines(content) if name in line]:
        return f"the line {mentions[-1]!r:.120} needs one plain whole number as its label, such as 1000"
    return "its output has no line of name.png,label for them"


def _lines(content: bytes) -> list[str]:
    return [line.strip() for line in content.decode("utf-8-sig", "replace").splitlines()]


def _form(line: re.Match[str]) -> tuple[bool, int]:
    """Whether the label has a point, and how many columns follow it after commas."""
    return "." in line["label"], line["rest"].rstrip(",").count(",")


def stem(name: str) -> str:
    return re.sub(r"(?i)\.(png|jpg)$", "", name.strip().rpartition("/")[2])
