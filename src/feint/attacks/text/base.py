"""What the attacks on text share."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from feint.attacks.text.draft import Draft, Search
from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.run import Run


@dataclass(frozen=True)
class Rewriter(Attack):
    """An attack that is written for one text. Its questions are batched with those about the other texts."""

    norms: ClassVar[tuple[str, ...]] = ("Words", "Edits")
    uses: ClassVar[tuple[str, ...]]
    """The kinds of change that it makes: "typos", "synonyms" or both."""

    queries: int = 2000

    @abstractmethod
    def rewrite(self, draft: Draft) -> Search[None]:
        """Improve `draft`, which ends the search once the goal is met or the queries are spent."""

    def search(self, run: Run) -> Iterator[None]:
        raise InputError(f"{self.name} rewrites text, and this model takes arrays.")
