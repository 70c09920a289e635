"""How results for text read."""

from typing import Any

from torch import Tensor

from feint.core.kinds.base import Kind
from feint.core.settings import Subject
from feint.core.threats.wording import Edits, Words
from feint.core.words import as_text


class Text(Kind):
    threats = (Words, Edits)
    sample = "text"

    def as_given(self, examples: list[Tensor], subject: Subject) -> Any:
        return [as_text(example) for example in examples]


KIND = Text()
