"""The task for speech."""

import os

from feint.attacks.speech import CarliniWagnerAudio
from feint.core.threats.loudness import Loudness
from feint.evaluation.tasks.base import Order, Task
from feint.io.models import hf
from feint.io.speech.recogniser import is_pair


def open_task(order: Order) -> Task | None:
    fits = is_pair(order.model) or hf.architecture(order.model).endswith("ForCTC")
    is_wav = isinstance(order.data, str | os.PathLike) and os.fspath(order.data).lower().endswith(".wav")
    meant = isinstance(order.threats[0], Loudness) and isinstance(order.attack, CarliniWagnerAudio | None)
    if not (fits or is_wav or meant):
        return None
    from feint.evaluation.tasks.speech.opening import open_speech

    return open_speech(order, fits)
