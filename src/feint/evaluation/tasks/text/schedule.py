"""The search of `evaluate` on text: each attack that fits, and then a local search for the texts that are left."""

from collections import Counter
from collections.abc import Sequence

from feint.attacks.text import DeepWordBug, HotFlip, WordSubstitution
from feint.attacks.text.base import Rewriter
from feint.attacks.text.draft import Draft, Search
from feint.attacks.text.rules import Rules
from feint.core.attack import Access
from feint.core.result import Check
from feint.core.threats.wording import Words
from feint.core.words import words
from feint.evaluation.tasks.text.exchange import exchange

_QUERIES = {"quick": 100, "standard": 600, "thorough": 6_000}
"""What the local search may spend on one text."""
_TELLING_WORDS = 200


class Schedule:
    """For one shard. `texts` and `labels` show which words belong to other classes."""

    def __init__(self, rules: Rules, access: Access, effort: str, texts: Sequence[str], labels: Sequence[int]) -> None:
        self._attacks: list[Rewriter] = [
            *[HotFlip()] * (access == "gradients"),
            *[DeepWordBug()] * rules.typos,
            *[WordSubstitution()] * (isinstance(rules.threat, Words) and rules.threat.synonyms),
        ]
        self._queries, self._smallest = _QUERIES[effort], rules.threat.eps is None
        self._counts = {label: Counter[str]() for label in labels}
        for text, label in zip(texts, labels, strict=True) if rules.free else ():
            self._counts[label].update(dict.fromkeys(words(text), 1))
        self._foreign: dict[int, list[str]] = {}
        self._tried = self._late = 0

    def search(self, draft: Draft, label: int) -> Search[bool]:
        for attack in self._attacks:
            if (yield from draft.run(attack.name, attack.rewrite(draft), attack.queries)):
                yield from draft.prune()
                if not self._smallest:
                    return True
                draft.tighten()
        start, foreign = draft.forward, self._words_against(label)
        while (yield from draft.run("Exchange", exchange(draft, foreign), start + self._queries - draft.forward)):
            late = draft.forward - start > 0.75 * self._queries
            yield from draft.prune()
            if not self._smallest:
                self._tried, self._late = self._tried + late, self._late + late
                return True
            draft.tighten()
        self._tried += draft.forward > start and not self._smallest
        return draft.found is not None

    def checks(self) -> list[Check]:
        meaning = "Texts were still falling when the queries ran out, so more effort would lower the figure."
        return [Check("The last quarter of the search gains nothing", self._tried, self._late, meaning)]

    def _words_against(self, label: int) -> list[str]:
        """The commonest words that texts of this class never have."""
        if label not in self._foreign:
            others = sum((counts for other, counts in self._counts.items() if other != label), Counter[str]())
            ranked = [word for word, _ in others.most_common() if word not in self._counts[label]]
            self._foreign[label] = ranked[:_TELLING_WORDS]
        return self._foreign[label]
