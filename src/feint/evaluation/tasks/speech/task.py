"""Clips, a recogniser, and the verdict on a transcript."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.speech.goals import Hearing, Mishear, Say, collapse
from feint.core.attack import Attack
from feint.core.cost import Cost
from feint.core.errors import InputError
from feint.core.export import csv_text
from feint.core.failures import record_exception
from feint.core.kinds.speech import reference
from feint.core.oracle import out_of_memory
from feint.core.result import Check, Result
from feint.core.sound import on_grid, peak, word_errors, words
from feint.core.threat import Threat
from feint.core.words import edit_distance
from feint.evaluation.tasks.base import Task, Verdict
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.tasks.speech.ears import Ears
from feint.evaluation.tasks.speech.search import PLANS, ClipSearch, distance
from feint.io.fingerprint import fingerprint
from feint.io.prepare import describe_steps
from feint.io.speech.clips import Clips
from feint.io.speech.wav import as_waveform, write_wav

_FAILED = Verdict(math.nan, False)


@dataclass(kw_only=True)
class SpeechTask(Task):
    """`target` is a phrase for each row, or None."""

    ears: Ears
    clips: Clips
    transcripts: list[str] | None
    digest: str
    """Of the waveforms."""
    attack: Attack | None
    effort: str
    minimal: bool
    _clean: dict[int, list[int] | None] = field(default_factory=dict)
    """The likeliest token in each frame of the clean clip in hand, by its row."""

    partial = True
    bottomless = True

    def read(self, rows: np.ndarray) -> list[Tensor]:
        rate, clips = self.ears.recogniser.rate, self.clips
        return [as_waveform(*clips.samples(at, rate), rate, clips.names[at]) for at in self.index[rows]]

    def borrowed(self, seed: int) -> AbstractContextManager[object]:
        return self.ears.model(self.cost).borrowed(seed)

    def judge(self, rows: np.ndarray, inputs: list[Tensor]) -> list[Verdict]:
        self.cost.add_completed(Cost(len(rows)))  # the recogniser reserves its own queries
        return [self._judge(*clip) for clip in zip(rows.tolist(), inputs, self.read(rows), strict=True)]

    def distance(self, threat: Threat, example: Tensor, clean: Tensor) -> float:
        if example.shape != clean.shape or not example.equal(on_grid(example)):
            return math.inf
        return distance(threat, peak(example - clean), clean)

    def search(self, ledger: TaskLedger, tell: Callable[[str, float], None]) -> list[Check]:
        for at in ledger.open():
            if ledger.best[at].right > 0 if self.target is None else not ledger.best[at].met:
                attacks = PLANS[self.effort] if self.attack is None else (self.attack,)
                ClipSearch(self, ledger, at, self._goal(int(ledger.rows[at]), ledger.x[at]), tell).run(attacks)
        return []

    def describe_output(self) -> str:
        return "The model's output is read as CTC logits, and decoded greedily."

    def describe_preprocessing(self) -> str:
        return describe_steps([f"the model's feature extractor, at {self.ears.recogniser.rate} Hz"])

    def fingerprints(self) -> dict[str, str]:
        recogniser = self.ears.recogniser
        # Published files often lack this tensor, which then differs with each load. Only training uses it.
        weights = {k: v for k, v in recogniser.net.state_dict().items() if not k.endswith("masked_spec_embed")}
        config = {k: v for k, v in recogniser.net.config.to_dict().items() if k[0] != "_" and "version" not in k}
        vocabulary = sorted(recogniser.tokenizer.get_vocab().items())
        scaling = recogniser.rate, getattr(recogniser.extractor, "do_normalize", False)
        return {
            "model": fingerprint((weights, dict(sorted(config.items())), vocabulary, scaling)),
            "data": fingerprint((self.digest, self.index, self.transcripts, self.target)),
        }

    def truth(self, row: int) -> Any:
        return {"transcript": self.transcripts and self.transcripts[row], "target": self.target and self.target[row]}

    def export(self, folder: Path, result: Result, examples: Iterable[Tensor]) -> None:
        """WAV files, and a table with which the folder can be given as data."""
        names = [PurePosixPath(name).stem for name in self.subject.sample_names or ()]
        if len({name.casefold() for name in names}) < len(names):
            names = [f"{position}-{name}" for position, name in zip(self.index, names, strict=True)]
        lines = [["file", "transcript", "heard"]]
        for name, x, record in zip(names, examples, result.rows.record, strict=True):
            write_wav(folder / f"{name}.wav", x, self.ears.recogniser.rate)
            # From "./", no name reads as a formula.
            lines.append([f"./{name}.wav", reference(record), (record["attacked"][-1] or {}).get("text", "")])
        (folder / "transcripts.csv").write_text(csv_text(lines), encoding="utf-8")

    def _judge(self, row: int, x: Tensor, clean: Tensor) -> Verdict:
        before = self._clean_path(row, clean)
        path = before if x.equal(clean) else self._path(x)
        if path is None or before is None:
            return _FAILED
        text, truth = self.ears.recogniser.decode(path), self._reference(row, before)
        errors, length = word_errors(truth, text), max(len(words(truth)), 1)
        if self.target is not None:
            margin, met = float(edit_distance(text, self.target[row])), text.split() == self.target[row].split()
        else:
            margin, met = 1 - errors / length, errors >= min(self._errors(row, before) + 1, length)
        # The target may share most words with the truth, and is a break all the same.
        lost = met and path != before and (self.target is not None or self.minimal)
        change = peak(x - clean) / (peak(clean) or 1)
        said = {"text": text, "errors": errors, "met": met, "change": change}
        return Verdict(0.0 if lost else max(0.0, 1 - errors / length), met, margin, said)

    def _goal(self, row: int, clean: Tensor) -> Hearing:
        recogniser, classes = self.ears.recogniser, torch.zeros(1, dtype=torch.long, device=self.device)
        if self.target is not None:
            return Say(classes, True, recogniser=recogniser, phrase=self.target[row])
        path = self._clean_path(row, clean)
        assert path is not None
        truth = self._reference(row, path)
        errors = self._errors(row, path) + 1 if self.minimal else max(len(words(truth)), 1)
        tokens = collapse(path, recogniser.blank)
        return Mishear(classes, recogniser=recogniser, reference=truth, errors=errors, tokens=tokens)

    def _reference(self, row: int, clean_path: list[int]) -> str:
        return self.ears.recogniser.decode(clean_path) if self.transcripts is None else self.transcripts[row]

    def _errors(self, row: int, clean_path: list[int]) -> int:
        return word_errors(self._reference(row, clean_path), self.ears.recogniser.decode(clean_path))

    def _clean_path(self, row: int, clean: Tensor) -> list[int] | None:
        if row not in self._clean:
            self._clean = {row: self._path(clean)}
        return self._clean[row]

    def _path(self, x: Tensor) -> list[int] | None:
        try:
            scores = self.ears.recogniser.scores(x)
        except Exception as error:
            if out_of_memory(error):
                raise InputError("The model runs out of memory on a single clip. Cut the clips shorter.") from error
            record_exception(error)
            return None
        return scores.argmax(1).tolist() if scores.isfinite().all() else None
