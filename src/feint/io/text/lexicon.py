"""Word vectors, and the neighbours of a word among them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional

from feint.core import atomic
from feint.core.errors import InputError
from feint.core.seeding import seeded
from feint.io.extras import require
from feint.io.fingerprint import fingerprint
from feint.io.models import hf
from feint.io.paths import at_home
from feint.io.text.classifier import Classifier
from feint.io.text.transformer import Transformer

MOST_WORDS = 100_000
"""Files and tokenizers list the commonest words first, and the rest are left out."""
_WORTH_KEEPING = 2_000
_BATCH = 256


class Lexicon:
    """Words in lower case that may stand for others. `embed` gives vectors to words that are not among them."""

    def __init__(
        self, words: Sequence[str], vectors: Tensor, embed: Callable[[list[str]], Tensor] | None = None
    ) -> None:
        self.words, self._embed = words, embed
        self._table = functional.normalize(vectors.float(), dim=1)
        self._places = {word: place for place, word in enumerate(words)}
        self._others: dict[str, Tensor] = {}

    def similarity(self, old: str, new: str) -> float:
        """The cosine, or -1 if `old` has no vector or `new` is not among the words."""
        self._meet([old])
        vector = self._vector(old)
        if vector is None or new not in self._places:
            return -1
        return float(vector.double() @ self._table[self._places[new]].double())

    def neighbours(self, words: Iterable[str], least: float, most: int) -> dict[str, list[str]]:
        """For each word that has a vector, its nearest `most` with a cosine of about `least` or more, in order."""
        words = list(dict.fromkeys(words))
        self._meet(words)
        vectors = {word: vector for word in words if (vector := self._vector(word)) is not None}
        known, found = list(vectors), {}
        for start in range(0, len(known), _BATCH):
            batch = known[start : start + _BATCH]
            cosines = torch.stack([vectors[word] for word in batch]) @ self._table.T
            values, places = cosines.topk(min(most + 1, len(self.words)), 1)
            for word, row, near in zip(batch, places, values >= least - 1e-5, strict=True):
                found[word] = [self.words[place] for place in row[near].tolist() if self.words[place] != word]
        return found

    def _vector(self, word: str) -> Tensor | None:
        return self._table[self._places[word]] if word in self._places else self._others.get(word)

    def _meet(self, words: list[str]) -> None:
        if self._embed and (new := [word for word in words if self._vector(word) is None]):
            self._others |= zip(new, functional.normalize(self._embed(new), dim=1), strict=True)


def load_lexicon(source: str, model: Classifier) -> Lexicon:
    """`source` is `hf:NAME`, "model", or a file of vectors."""
    if source == "model":
        if not isinstance(model, Transformer) or not hasattr(model.net, "get_input_embeddings"):
            raise InputError(
                "This model shows no embeddings. Give the neighbours as hf:NAME or a file of word vectors."
            )
        ids = _whole_words(model.tokenizer)
        vectors = model.embed(torch.tensor(list(ids.values())))
        # All of a model's embeddings lean one way, which would make any two words seem alike.
        return Lexicon(list(ids), vectors - vectors.mean(0))
    if (name := hf.name_of(source)) is None:
        return _read(at_home(source))
    try:
        with seeded():
            net = hf.load_net(name, "AutoModel", "embed text").float()
        tokenizer = hf.load_processor(name, "AutoTokenizer")
    except InputError as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{cause}\nIt supplies the synonyms: neighbours=model or similarity=1 does without."
        ) from error
    words, embed = list(_whole_words(tokenizer)), partial(_encode, net, tokenizer)
    if len(words) < _WORTH_KEEPING:
        return Lexicon(words, embed(words), embed)
    return Lexicon(words, _kept(fingerprint((net.state_dict(), "\n".join(words))), lambda: embed(words)), embed)


def _whole_words(tokenizer: Any) -> dict[str, int]:
    """The words in lower case that are one token each, with their ids."""
    tokens = sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
    spelled = dict.fromkeys(tokenizer.convert_tokens_to_string([token]).strip() for token, _ in tokens)
    words = [word for word in spelled if word.isalpha() and word == word.lower()][:MOST_WORDS]
    ids = tokenizer([" " + word for word in words], add_special_tokens=False)["input_ids"] if words else []
    whole = {w: row[0] for w, row in zip(words, ids, strict=True) if len(row) == 1 and row[0] != tokenizer.unk_token_id}
    if not whole:
        raise InputError("The tokenizer holds no whole words to take synonyms from. Give other neighbours.")
    return whole


def _encode(net: nn.Module, tokenizer: Any, words: list[str]) -> Tensor:
    """The mean of the last layer over each word by itself, as sentence-transformers pools it."""
    ids = tokenizer([" " + word for word in words], truncation=True, max_length=16)["input_ids"]
    lengths = np.array(list(map(len, ids)))
    vectors: dict[int, Tensor] = {}
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length).tolist()
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            with torch.no_grad():
                states = net(input_ids=torch.tensor([ids[row] for row in batch])).last_hidden_state
            vectors.update(zip(batch, states.mean(1), strict=True))
    return torch.stack([vectors[row] for row in range(len(words))])


def _kept(name: str, make: Callable[[], Tensor]) -> Tensor:
    """What `make` gives, kept in Hugging Face's cache where that can be written."""
    path = Path(require("huggingface_hub.constants", "hf").HF_ASSETS_CACHE) / "feint" / f"{name}.safetensors"
    with suppress(OSError, SafetensorError):
        return load_file(path)["vectors"]
    vectors = make()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.writing(path) as file:
            file.write(save({"vectors": vectors}))
    return vectors


def _read(path: Path) -> Lexicon:
    """A word and its numbers on each line, as GloVe, fastText and the counter-fitted vectors come."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. The neighbours are hf:NAME, a file of word vectors, or model.")
    vectors: dict[str, np.ndarray] = {}
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in islice(file, MOST_WORDS):
                number += 1
                word, *values = line.split() or [""]
                if word.isalpha() and word.lower() not in vectors:
                    vector = vectors[word.lower()] = np.array(values, np.float32)
                    if len(vector) != len(next(iter(vectors.values()))) or not np.isfinite(vector).all() or not values:
                        raise ValueError(word)
    except OSError, ValueError:
        vectors.clear()
    if not vectors:
        raise InputError(
            f"{path} cannot be read as word vectors, at line {max(number, 1)}. "
            "Each line has a word and then as many numbers as the others, in UTF-8 with spaces between."
        )
    return Lexicon(list(vectors), torch.from_numpy(np.stack(list(vectors.values()))))
