"""Clips as people have them: a file, a folder, a table, or waveforms from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.text import counted
from feint.io.paths import at_home
from feint.io.speech.listing import read_listing
from feint.io.speech.wav import read_wav

_TABLES = (".csv", ".tsv")
_FORMS = "Give a WAV file, a folder or table of them, a list of waveforms, or (waveforms, transcripts)."


@dataclass
class Clips:
    """Clips that are not read yet."""

    sources: list[Any]
    names: list[str]
    origin: str
    transcripts: list[str] | None = None
    targets: list[str] | None = None
    target_column: str | None = None
    notes: list[str] = field(default_factory=list)

    def samples(self, position: int, rate: int) -> tuple[np.ndarray, int]:
        """A clip as it is stored, with any channels last, and its rate: `rate`, if it does not say."""
        source = self.sources[position]
        if isinstance(source, str | os.PathLike):
            return read_wav(at_home(source))
        if isinstance(source, Mapping) and {"array", "sampling_rate"} <= source.keys():
            source, rate = source["array"], source["sampling_rate"]
        elif _has_rate(source):
            source, rate = source if isinstance(source[1], Integral) else source[::-1]
        if isinstance(source, Tensor):
            source = source.detach().to("cpu", torch.float64 if source.is_floating_point() else source.dtype).numpy()
        if not isinstance(source, np.ndarray):
            raise InputError(f"{self.names[position]} is {source!r:.40}, and not an array. {_FORMS}")
        return source.T if source.ndim == 2 and source.shape[0] < source.shape[1] else source, rate


def open_clips(data: Any, text: str | None, target: object) -> Clips:
    """`text` and `target` are as for `read_listing`."""
    clips = _from_path(at_home(data), text, target) if isinstance(data, str | os.PathLike) else _from_python(data)
    if text is not None and (clips.transcripts is None or not isinstance(data, str | os.PathLike)):
        raise InputError(f"There is no table to take the column {text!r} from. Leave the column out.")
    return clips


def _from_path(path: Path, text: str | None, target: object) -> Clips:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. {_FORMS}")
    if path.is_dir():
        files = sorted(f for f in path.rglob("*") if not any(part[0] == "." for part in f.relative_to(path).parts))
        wavs = [file for file in files if file.suffix.lower() == ".wav" and file.is_file()]
        tables = [file for file in files if file.parent == path and file.suffix.lower() in _TABLES]
        if not wavs:
            raise InputError(f"There are no WAV files in {path}. Convert sound in other formats to WAV.")
    elif path.suffix.lower() == ".wav":
        return Clips([path], [path.name], str(path))
    elif path.suffix.lower() in (*_TABLES, ".txt"):
        wavs, tables = [], [path]
    else:
        raise InputError(f"{path} is neither a WAV file nor a table of them. Convert sound in other formats to WAV.")
    listings = {table: listing for table in tables if (listing := read_listing(table, text, target))}
    if len(listings) > 1:
        raise InputError(
            f"{path} has several tables of clips: {', '.join(t.name for t in listings)}. Give one of them."
        )
    if not listings:
        if not wavs:
            raise InputError(f"{path} names no WAV file. It needs a column of paths that start from its folder.")
        notes = [f"{table.name} names no WAV file, and was not used." for table in tables]
        return Clips(wavs, [_name(wav, path) for wav in wavs], str(path), notes=notes)
    ((table, listing),) = listings.items()
    names, left = [_name(file, table.parent) for file in listing.files], len(set(wavs) - set(listing.files))
    notes = [f"{table.name} leaves out {counted(left, 'WAV file')} of its folder, and so does this run."] * bool(left)
    return Clips(listing.files, names, str(table), listing.transcripts, listing.targets, listing.target_column, notes)


def _name(file: Path, folder: Path) -> str:
    return file.relative_to(folder).as_posix() if file.is_relative_to(folder) else file.name


def _from_python(data: Any) -> Clips:
    transcripts = None
    if isinstance(data, tuple) and len(data) == 2 and _is_text(data[1]):
        data, transcripts = data[0], [data[1]] if isinstance(data[1], str) else list(map(str, data[1]))
    if isinstance(data, str | os.PathLike | Mapping) or _has_rate(data) or getattr(data, "ndim", None) == 1:
        data = [data]
    if not isinstance(data, Sequence | np.ndarray | Tensor):
        raise InputError(f"Cannot take clips from {data!r:.60}. {_FORMS}")
    if transcripts is not None and len(transcripts) != len(data):
        raise InputError(f"There are {counted(len(transcripts), 'transcript')} for {counted(len(data), 'clip')}.")
    names = [Path(one).name if isinstance(one, str | os.PathLike) else f"clip-{n}" for n, one in enumerate(data)]
    return Clips(list(data), names, "the data", transcripts)


def _is_text(value: Any) -> bool:
    texts = value if isinstance(value, list | tuple | np.ndarray) else [value]
    return all(isinstance(text, str) and not text.lower().endswith(".wav") for text in texts)


def _has_rate(value: Any) -> bool:
    """Whether it is a waveform with its rate, in the order of torchaudio or of SciPy."""
    return isinstance(value, tuple) and len(value) == 2 and any(isinstance(part, Integral) for part in value)
