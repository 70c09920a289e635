"""What the report shows of speech."""

import base64
import io
from dataclasses import dataclass
from difflib import SequenceMatcher

from torch import Tensor

from feint.core.kinds.speech import in_decibels, reference
from feint.core.result import Result
from feint.core.sound import words
from feint.core.text import printable
from feint.core.threats.loudness import decibels
from feint.io.speech.wav import write_wav

_MOST_SAMPLES = 160_000
"""Of one player: 10 s at 16 kHz."""
_ROOM = 2_000_000
"""The samples of all players, which take 5.3 MB of the page."""

Marked = list[tuple[str, bool]]
"""Words, each with whether it is wrong."""


@dataclass(frozen=True)
class Clip:
    name: str
    distortion: str
    transcript: str | None
    target: str | None
    reached: bool
    before: Marked
    after: Marked
    sounds: tuple[str, str, str]
    """The clip, the example and the change alone, as data URIs."""
    cut: float | None
    """The seconds that the players hold, if that is not all."""


def exhibits(result: Result) -> list[Clip]:
    rate, names = (result.subject.details or {})["rate"], result.subject.sample_names or ()
    clips, room = [], _ROOM
    for exhibit in result.gallery:
        record = result.rows.record[exhibit.row]
        clean, example, said = (
            exhibit.clean[:_MOST_SAMPLES],
            exhibit.adversarial[:_MOST_SAMPLES],
            record["attacked"][-1],
        )
        if (room := room - 3 * len(clean)) < 0:
            break
        transcript, target = (text and printable(text) for text in map(record["truth"].get, ("transcript", "target")))
        clips.append(
            Clip(
                name=printable(names[exhibit.row]),
                distortion=in_decibels(decibels(said["change"])),
                transcript=transcript,
                target=target,
                reached=said["met"],
                before=_marked(record["clean"]["text"], reference(record)),
                after=_marked(said["text"], reference(record)),
                sounds=(_data_uri(clean, rate), _data_uri(example, rate), _data_uri(example - clean, rate)),
                cut=len(clean) / rate if len(clean) < len(exhibit.clean) else None,
            )
        )
    return clips


def _marked(text: str, truth: str) -> Marked:
    shown = text.split()
    matcher = SequenceMatcher(None, [" ".join(words(word)) for word in shown], words(truth), autojunk=False)
    right = {start + step for start, _, size in matcher.get_matching_blocks() for step in range(size)}
    return [(printable(word), place not in right) for place, word in enumerate(shown)]


def _data_uri(x: Tensor, rate: int) -> str:
    file = io.BytesIO()
    write_wav(file, x, rate)
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()
