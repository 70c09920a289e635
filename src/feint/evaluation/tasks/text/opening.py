"""From an order to a task on text, with every refusal before the long work."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from feint.attacks.methods import check_fit
from feint.attacks.text.base import Rewriter
from feint.core.attack import Attack
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.opposites import has_synonyms
from feint.core.settings import Subject
from feint.core.text import counted
from feint.core.threats.wording import Edits, Words
from feint.core.words import words
from feint.evaluation.tasks.base import Order
from feint.evaluation.tasks.text.task import TextTask
from feint.io import targets
from feint.io.card import Card, Published
from feint.io.labels import Labels
from feint.io.prepare import choose
from feint.io.source import unread
from feint.io.text.classifier import Classifier
from feint.io.text.corpus import open_corpus
from feint.io.text.lexicon import Lexicon, load_lexicon
from feint.io.text.models import load_classifier, reads_text

_PROBES = 64
_SHARD_CHARACTERS, _MOST_IN_SHARD = 1 << 16, 256


def open_text(order: Order) -> TextTask:
    threat, attack = _checked(order)
    corpus = open_corpus(order.data, order.text, order.label)
    source = corpus.source
    index = choose(source.count, source.origin, order.limit, order.seed)
    texts, labels = [corpus.texts[position] for position in index], Labels.read(source, index)
    model = load_classifier(order.model, order.weights, order.device, order.output_key)
    with model.borrowed():
        model.bind(texts[:_PROBES], 0 if labels is None else int(labels.numbers.max()) + 1, source.classes)
    if attack is not None:
        check_fit(attack, threat, model.access)
    if labels is not None:
        numbered = Published(model.net, card=Card(class_names=model.class_names))
        numbered.classes = model.classes
        labels = labels.for_model(numbered, source, index)
    names = model.class_names or (labels.class_names if labels else None)
    data = Data(index, unread, None, class_names=names)
    aims = None if order.target is None else targets.resolve(order.target, data, model.classes, order.limit is not None)
    notes = [*model.notes, *(labels.notes if labels else [_UNLABELLED]), *_window_notes(model, texts)]
    if attack is None and model.access == "labels":
        notes.append("The model gives only labels, so the search had no scores to follow.")
    lexicon = None
    if isinstance(threat, Words):
        notes += _budget_notes(order.threats, texts)
        if threat.synonyms and (attack is None or "synonyms" in attack.uses):
            lexicon = load_lexicon(threat.neighbours, model)
            notes.append(_synonym_note(threat, lexicon, texts))
    mean_length = sum(map(len, texts)) // len(texts) + 1
    return TextTask(
        subject=Subject(_name(order, model), model.classes, labels is not None, names, kind="text"),
        index=index,
        shard_size=int(np.clip(_SHARD_CHARACTERS // mean_length, 4, _MOST_IN_SHARD)),
        device=model.device,
        target=None if aims is None else (aims[index] if aims.ndim else aims).tolist(),
        given_target=None if aims is None else aims.tolist(),
        notes=notes,
        cost=model.cost,
        model=model,
        texts=texts,
        labels=None if labels is None else labels.numbers,
        lexicon=lexicon,
        attack=attack,
        effort=order.effort,
    )


_UNLABELLED = "The data has no labels, so the model's own predictions stand in for them."


def _name(order: Order, model: Classifier) -> str:
    """A pair or a pipeline goes by its network."""
    if isinstance(order.model, str) or not reads_text(order.model):
        return order.name
    return PurePath(getattr(model.net, "name_or_path", "")).name or type(model.net).__name__


def _checked(order: Order) -> tuple[Words | Edits, Rewriter | None]:
    threat, attack = order.threats[-1], order.attack
    if not isinstance(threat, Words | Edits):
        raise InputError(
            f"{order.name} reads text, which {threat.norm} does not measure. Give a share of the words or a number of "
            "characters:\n--threat words:0.2 or --threat edits:5; in Python, feint.Words(0.2) or feint.Edits(5)."
        )
    if given := [name for name in ("bounds", "mean", "std") if getattr(order, name) is not None]:
        raise InputError(f"Text has no {given[0]}. Leave that out.")
    return threat, None if attack is None else _fitting(attack, threat)


def _fitting(attack: Attack, threat: Words | Edits) -> Rewriter:
    if threat.eps is None:
        raise InputError(f"{attack.name} needs a budget: write {threat.form}. evaluate finds the smallest by itself.")
    check_fit(attack, threat, "gradients")
    if not isinstance(attack, Rewriter):
        raise InputError(f"{attack.name} does not rewrite text. Use DeepWordBug, HotFlip or WordSubstitution.")
    if isinstance(threat, Words) and not any(getattr(threat, kind) for kind in attack.uses):
        raise InputError(f"{attack.name} makes {attack.uses[0]}, and {threat} allows none. Choose another attack.")
    return attack


def _window_notes(model: Classifier, texts: list[str]) -> list[str]:
    spans = map(model.reach, texts)
    cut = sum(bool((text[:start] + text[end:]).strip()) for text, (start, end) in zip(texts, spans, strict=True))
    return [f"The model's window cuts {counted(cut, 'text')} short. Only the part that it reads was changed."] * (
        cut > 0
    )


def _budget_notes(threats: Sequence[Any], texts: list[str]) -> list[str]:
    counts = [len(words(text)) for text in texts]
    short = {threat: sum(not threat.most(count) for count in counts) for threat in threats if threat.eps != 0}
    return [
        f"Under {threat}, no word may change in {counted(count, 'text')}: the share is rounded down."
        for threat, count in short.items()
        if count
    ]


def _synonym_note(threat: Words, lexicon: Lexicon, texts: list[str]) -> str:
    sample = [word.lower() for text in texts[:_PROBES] for word in words(text)[:_PROBES] if has_synonyms(word)]
    near = lexicon.neighbours(sample, threat.similarity, 1)
    share = sum(bool(near.get(word)) for word in sample) / max(len(sample), 1)
    source = "the model's own embeddings" if threat.neighbours == "model" else threat.neighbours
    return (
        f"A synonym has a cosine of {threat.similarity:g} or more by {source}, and about {share:.0%} of the content "
        "words have one. Some change the meaning all the same: read the examples."
    )
