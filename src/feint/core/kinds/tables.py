"""How results for tables read."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from feint.core.frames import as_frame, dtype_from_record
from feint.core.kinds.base import Kind
from feint.core.settings import Subject
from feint.core.threats.features import Features

if TYPE_CHECKING:
    from feint.core.result import Result


class Tables(Kind):
    """`Subject.details` has the columns' `names`, `texts`, `types` and `dtypes`, and the data's `form` and `index`."""

    threats = (Features,)

    def caveat(self, result: Result) -> str | None:
        rows, aimed = result.rows, result.settings.target is not None
        attacked = (rows.clean > 0) & (rows.target != rows.label)
        known = rows.status != "error"
        for threat in result.threats:
            broken = rows.exact if threat.eps is None else rows.distance <= threat.eps
            known &= broken | (rows.proved >= threat.radius) | (threat.eps == 0)
        if not (result.subject.details or {})["exact"] or result.threats[-1].eps == 0:
            return None
        only = " Only the target counts, as a break and in a proof: with no target, it may be far lower." * aimed
        if ((rows.clean > 0) & ~attacked).any():
            only += " Samples of the target class count as robust, and are not among the certified."
        if undecided := int((attacked & ~known).sum()):
            return f"The exact search left {undecided:,} undecided, so the figure is an upper bound.{only}"
        return f"The figure is exact: each sample has an example or a proof.{only}"

    def as_given(self, examples: list[Tensor], subject: Subject) -> Any:
        details, rows = subject.details or {}, torch.stack(examples)
        texts, types = ({int(at): value for at, value in details[key].items()} for key in ("texts", "types"))
        if details["form"] == "tensor":
            return rows
        if (details["form"] == "array" and not texts) or not find_spec("pandas"):
            return rows.numpy()
        # A CSV file has no `dtypes`, and neither has a run that was stored before they were recorded.
        records: dict[int, Any] = {column: "bool" for column, name in types.items() if name == "bool"}
        records |= {column: {"categories": texts[column], "ordered": False} for column in types.keys() & texts.keys()}
        records |= {int(column): record for column, record in details.get("dtypes", {}).items()}
        dtypes = {column: dtype_from_record(record) for column, record in records.items()}
        frame = as_frame(rows.numpy(), details["headings"] or details["names"], texts, dtypes)
        return frame.to_numpy() if details["form"] == "array" else frame.set_axis(details["index"])


KIND = Tables()
