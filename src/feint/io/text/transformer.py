"""A network with its tokenizer. Texts go through it in batches of like length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.model import as_output
from feint.io.fingerprint import fingerprint
from feint.io.text.classifier import Classifier, answered, rows_of
from feint.twin.tokens import Twin

type Encoding = dict[str, list[int]]

_CLOSE_CALL = 0.05
_MOST_PADDING, _MOST_SKIPPED = 0.05, 0.25  # of a batch's tokens
_MOST_SPELLINGS = 200_000


@dataclass(frozen=True)
class Slopes:
    """How a loss changes with the embedding of each token of one text."""

    owner: Transformer
    spans: np.ndarray
    """Where each token starts and ends in the text."""
    gradient: Tensor
    own: Tensor
    """Each token's embedding times its gradient."""

    def pull(self, start: int, end: int) -> float:
        """How much the characters from `start` to `end` matter."""
        return float(self.gradient[self._tokens(start, end)].norm())

    def gains(self, start: int, end: int, spellings: Sequence[str]) -> np.ndarray:
        """To first order, the rise in the loss if each of `spellings` stood there, its tokens spread over the old."""
        tokens = self._tokens(start, end)
        ids = self.owner.spell(spellings)
        distinct, places = np.unique(np.concatenate(ids), return_inverse=True)
        rises = (self.owner.embed(torch.from_numpy(distinct)) @ self.gradient[tokens].sum(0)).numpy()
        counts = np.array(list(map(len, ids)))
        sums = np.bincount(np.repeat(np.arange(len(ids)), counts), rises[places], len(ids))
        return sums / counts.clip(1) - float(self.own[tokens].sum())

    def _tokens(self, start: int, end: int) -> Tensor:
        return torch.from_numpy(np.flatnonzero((self.spans[:, 0] < end) & (self.spans[:, 1] > start)))


class Transformer(Classifier):
    """It reads as much of a text as its window holds, as `truncation=True` does."""

    def __init__(self, net: nn.Module, tokenizer: Any, device: torch.device) -> None:
        super().__init__(net, device)
        self.tokenizer, config = tokenizer, getattr(net, "config", None)
        if (problem := getattr(config, "problem_type", None)) in ("regression", "multi_label_classification"):
            raise InputError(f"The model is for {problem.replace('_', ' ')}. Give one that picks one class for a text.")
        self._window = _window(net, tokenizer)
        # A model that reads its last token finds it by the padding's id, and cannot take a batch if it knows of none.
        self._batches = getattr(config, "pad_token_id", 0) is not None
        own = tokenizer.pad_token_id
        self._pads = own is not None and own == getattr(config, "pad_token_id", own)
        self._pads &= "attention_mask" in tokenizer.model_input_names
        self._spelled: dict[str, np.ndarray] = {}

    def bind(self, texts: Sequence[str], classes: int, names: Sequence[str] | None) -> None:
        texts = sorted(filter(str.strip, texts), key=len)[:2] or ["a"]
        self.classes = max(len(answered(self._logits(texts, None))[0]), 2)
        known = getattr(getattr(self.net, "config", None), "id2label", None) or {}
        if sorted(known) == list(range(self.classes)) and (known[0] != "LABEL_0" or "LABEL_0" in (names or ())):
            self.class_names = [str(known[number]) for number in range(self.classes)]
        if getattr(self.tokenizer, "is_fast", False) and hasattr(self.net, "get_input_embeddings"):
            slopes = self.slopes(texts, lambda scores, rows: scores[:, 1] - scores[:, 0])
            self.access = "gradients" if any(slopes) else "scores"

    def scores(self, texts: Sequence[str]) -> Tensor:
        scores = self.estimates(texts)
        # Rounding depends on the batch, so a close call is settled on the text alone.
        top = scores.topk(2, 1).values
        for row in (top[:, 0] - top[:, 1] < _CLOSE_CALL).nonzero()[:, 0].tolist() if len(texts) > 1 else ():
            scores[row] = self.estimates([texts[row]])[0]
        return scores

    def estimates(self, texts: Sequence[str], twin: Twin | None = None) -> Tensor:
        """Scores that may depend a little on the batch, and on the `twin`."""
        answers = self._logits(texts, twin)
        return self._table([a if isinstance(a, Exception) else _two(a) for a in answers], self.classes)

    def slopes(
        self, texts: Sequence[str], loss: Callable[[Tensor, list[int]], Tensor], twin: Twin | None = None
    ) -> list[Slopes | None]:
        """For each text, those of `loss(scores of some texts, their places)`, or None where there is no gradient."""

        def call(rows: list[int], encodings: list[Encoding]) -> list[Slopes]:
            taken: list[Tensor] = []

            def take(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
                taken.append(output.detach().requires_grad_())
                return taken[-1].clone()

            with self.net.get_input_embeddings().register_forward_hook(take), torch.enable_grad():  # type: ignore[attr-defined]
                scores = _two(self.forward(encodings, twin).float())
                (gradient,) = torch.autograd.grad(loss(scores, rows).sum(), taken[0])
            self.cost.backward += len(rows)
            gradient = gradient.float().nan_to_num(0, 0, 0)
            own, gradient = (gradient * taken[0].detach()).sum(2).cpu(), gradient.cpu()
            spans = [np.array(encoding["offset_mapping"]).reshape(-1, 2) for encoding in encodings]
            return [Slopes(self, *parts) for parts in zip(spans, gradient, own, strict=True)]

        answers = self._batched(call, texts, twin, return_offsets_mapping=True)
        return [None if isinstance(answer, Exception) else answer for answer in answers]

    def reach(self, text: str) -> tuple[int, int]:
        if self._window is None or not getattr(self.tokenizer, "is_fast", False):
            return 0, len(text)
        encoding = self.encode([text], return_offsets_mapping=True)[0]
        if isinstance(encoding, Exception) or len(encoding["input_ids"]) < self._window:
            return 0, len(text)
        spans = np.array(encoding["offset_mapping"])
        spans = spans[spans[:, 1] > 0]
        return int(spans.min()), int(spans.max())

    def fingerprint(self) -> str:
        config = getattr(self.net, "config", None)
        settings = {} if config is None else config.to_dict()
        for passing in ("_name_or_path", "transformers_version", "architectures", "dtype"):
            settings.pop(passing, None)
        tokens = sorted(self.tokenizer.get_vocab().items()), self.encode(["Tokens, caf\u00e9s and 12 CASES."])
        weights = self.net.state_dict()  # type: ignore[attr-defined]
        return fingerprint((type(self.net), weights, repr(sorted(settings.items())), repr(tokens), self._window))

    def encode(self, texts: Sequence[str], **options: bool) -> list[Encoding | Exception]:
        def call(rows: list[int]) -> list[Encoding]:
            cut = self._window is not None
            batch = self.tokenizer([texts[row] for row in rows], truncation=cut, max_length=self._window, **options)
            return [dict(zip(batch, parts, strict=True)) for parts in zip(*batch.values(), strict=True)]

        return self._each(call, list(range(len(texts)))) if texts else []

    def forward(self, encodings: Sequence[Encoding], twin: Twin | None = None) -> Tensor:
        """The logits of one batch. Padding goes on the right, where it moves no token."""
        longest = max(len(encoding["input_ids"]) for encoding in encodings)
        batch = {}
        for name in encodings[0].keys() - {"offset_mapping"}:
            filler = [self.tokenizer.pad_token_id if name == "input_ids" else 0]
            rows = [encoding[name] + filler * (longest - len(encoding[name])) for encoding in encodings]
            batch[name] = torch.tensor(rows, device=self.device)
        self.cost.forward += len(encodings)
        with nullcontext() if twin is None else twin.over(batch.get("attention_mask")):
            logits = as_output(self.net(**batch))
        return logits[:, None] if logits.ndim == 1 else logits

    def spell(self, spellings: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each."""
        if len(self._spelled) > _MOST_SPELLINGS:
            self._spelled.clear()
        if new := [spelling for spelling in spellings if spelling not in self._spelled]:
            ids = self.tokenizer(new, add_special_tokens=False, return_attention_mask=False)["input_ids"]
            self._spelled |= {spelling: np.array(row, np.int64) for spelling, row in zip(new, ids, strict=True)}
        return [self._spelled[spelling] for spelling in spellings]

    def embed(self, ids: Tensor) -> Tensor:
        return self.net.get_input_embeddings()(ids.to(self.device)).detach().float().cpu()  # type: ignore[attr-defined]

    def _logits(self, texts: Sequence[str], twin: Twin | None) -> list[Any]:
        def call(rows: list[int], encodings: list[Encoding]) -> Sequence[Tensor]:
            return rows_of(self.forward(encodings, twin), len(rows)).unbind()

        return self._batched(call, texts, twin)

    def _batched(
        self,
        call: Callable[[list[int], list[Encoding]], Sequence[Any]],
        texts: Sequence[str],
        twin: Twin | None,
        **options: bool,
    ) -> list[Any]:
        encodings: list[Any] = self.encode(texts, **options)
        answers = list(encodings)
        lengths = {row: len(e["input_ids"]) for row, e in enumerate(encodings) if not isinstance(e, Exception)}
        for batch in self._grouped(lengths, _MOST_SKIPPED if twin and twin.skips_padding else _MOST_PADDING):
            found = self._each(lambda rows: call(rows, [encodings[row] for row in rows]), batch)
            for row, answer in zip(batch, found, strict=True):
                answers[row] = answer
        return answers

    def _grouped(self, lengths: dict[int, int], padding: float) -> Iterator[list[int]]:
        """Batches whose activations fit a processor's cache, or keep a GPU busy."""
        on_cpu = self.device.type == "cpu"
        room = (768 if on_cpu else 1 << 15) * self._batches
        spare = self._pads * padding * room
        batch, tokens = list[int](), 0
        for row in sorted(lengths, key=lengths.__getitem__):
            padded = (len(batch) + 1) * lengths[row]
            if batch and (padded > room or padded - tokens - lengths[row] > spare):
                yield batch
                batch, tokens = [], 0
            batch.append(row)
            tokens += lengths[row]
        if batch:
            yield batch


def _two(logits: Tensor) -> Tensor:
    """One logit stands for two classes."""
    return torch.cat([torch.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits


def _window(net: nn.Module, tokenizer: Any) -> int | None:
    """The most tokens that the model takes. A tokenizer that does not know says 1e30."""
    positions = getattr(getattr(net, "config", None), "max_position_embeddings", None)
    table = next((part for name, part in net.named_modules() if name.endswith(".position_embeddings")), None)
    if positions and (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts positions from there
    limits = [limit for limit in (positions, tokenizer.model_max_length) if limit and 0 < limit < 1e9]
    return min(limits, default=None)
