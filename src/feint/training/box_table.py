"""Each sample's box, from an array or a file."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.data import Data
from feint.core.errors import InputError, brief
from feint.io.paths import at_home
from feint.io.readers.delimited import DELIMITERS, normalize_name, read_rows
from feint.training.method import Method
from feint.training.methods.boxes import corners

_WANTED = "a row of left, top, right and bottom for each sample, in pixels and in the order of the data"
_HEADINGS = (("left", "top", "right", "bottom"), ("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"))
# 1,200 is left out: it is 1.2 in some countries.
_NUMBER = re.compile(r"(?![-+]?\d{1,3},\d{3}$)[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def read_boxes(boxes: Any, data: Data, shape: torch.Size, method: Method, limited: bool) -> Tensor | None:
    """A box for each position in the source, whose samples have this `shape`, if `method` needs them."""
    if not any(member.needs_boxes for member in method.members):
        if boxes is not None:
            raise InputError(f"{method.name} has no use for boxes. Leave them out.")
        return None
    if boxes is None:
        raise InputError(f"{method.name} needs --boxes FILE, a .npy or CSV file with {_WANTED}.")
    try:
        if isinstance(boxes, str | os.PathLike):
            path = at_home(boxes)
            boxes = np.load(path).astype(np.float32) if path.suffix.lower() == ".npy" else _from_text(path)
        table = torch.as_tensor(boxes, dtype=torch.float32, device="cpu")
    except InputError:
        raise
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"Cannot read the boxes ({brief(error)}). Give {_WANTED}.") from None
    # A limit hides the length of the source.
    if table.shape[1:] != (4,) or len(table) <= data.index.max() or (not limited and len(table) > len(data)):
        raise InputError(f"The boxes are shaped {tuple(table.shape)}, for {len(data)} samples. Give {_WANTED}.")
    corners(table, torch.Size([len(table), *shape]))
    return table


def _from_text(path: Path) -> list[list[float]]:
    rows = read_rows(path, lambda cells: sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 4, DELIMITERS + " ")
    first = next((at for at, (_, row) in enumerate(rows) if any(map(_NUMBER.fullmatch, row))), len(rows))
    columns, width = [0, 1, 2, 3], 4
    if first and len(heading := rows[first - 1][1]) >= 4:
        # Unread, a heading of x, y, width and height would pass for corners.
        names = list(map(normalize_name, heading))
        known = next((wanted for wanted in _HEADINGS if all(names.count(name) == 1 for name in wanted)), None)
        if known is None:
            raise InputError(f"The columns of {path} are {', '.join(heading):.80}. Give {_WANTED}, under those names.")
        columns, width = list(map(names.index, known)), len(names)
    for number, row in rows[first:]:
        if not max(columns) < len(row) <= width or not all(_NUMBER.fullmatch(row[column]) for column in columns):
            raise InputError(f"Line {number} of {path} holds {' | '.join(row):.80}. Give {_WANTED}.")
    return [[float(row[column].replace(",", ".")) for column in columns] for _, row in rows[first:]]
