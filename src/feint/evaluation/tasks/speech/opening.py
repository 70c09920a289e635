"""From an order to a task, with every refusal before the search."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.gradient import BIM, FGSM, PGD
from feint.attacks.speech import CarliniWagnerAudio
from feint.attacks.speech.goals import frames_for
from feint.core import hardware
from feint.core.errors import InputError
from feint.core.norms import Linf
from feint.core.settings import Subject
from feint.core.sound import BOUNDS, FULL_SCALE, peak
from feint.core.text import counted
from feint.core.threats.loudness import Loudness
from feint.evaluation.tasks.base import Order
from feint.evaluation.tasks.speech.ears import Ears
from feint.evaluation.tasks.speech.task import SpeechTask
from feint.io.prepare import choose
from feint.io.speech.clips import Clips, open_clips
from feint.io.speech.recogniser import Recogniser, is_pair, load_recogniser
from feint.io.speech.wav import as_waveform

_PLAIN = (PGD, BIM, FGSM)


def open_speech(order: Order, fits: bool) -> SpeechTask:
    if not fits:
        raise InputError(
            f"Speech needs a CTC model, and {order.name} is not one with its processor. Give hf:NAME, such as "
            "hf:facebook/wav2vec2-base-960h, or from Python (model, processor)."
        )
    _check_threats(order)
    _check_options(order)
    clips = open_clips(order.data, order.text or order.label, order.target if _is_one(order.target) else "")
    index = choose(len(clips.sources), clips.origin, order.limit, order.seed)
    phrases, notes = _phrases(order.target, clips), list(clips.notes)
    if order.output_key is not None:
        raise InputError(f"A speech recogniser's output is its CTC logits. Leave out output_key={order.output_key!r}.")
    recogniser = _placed(load_recogniser(order.model, order.weights), order)
    spelled = {} if phrases is None else {phrase: recogniser.spell(phrase) for phrase in {phrases[at] for at in index}}
    targets = None if phrases is None else [spelled[phrases[at]] for at in index]

    rate, digest, converted, probe = recogniser.rate, hashlib.sha256(), 0, torch.zeros(0)
    for row, position in enumerate(index):
        name, (samples, own_rate) = clips.names[position], clips.samples(position, rate)
        x = as_waveform(samples, own_rate, rate, name)
        _check_clip(x, name, recogniser, targets[row] if targets else None, order)
        converted += own_rate != rate or samples.size > len(samples)
        digest.update(len(x).to_bytes(8) + x.numpy().tobytes())
        probe = probe if len(probe) and peak(probe) else x

    if converted:
        notes.append(
            f"{counted(converted, 'clip')} had to be converted to one channel at {rate:,} Hz before the attack."
        )
    if clips.transcripts is None:
        notes.append("The data has no transcripts, so errors are counted against the model's own for the clean clips.")
    if order.target is None and targets:
        notes.append(f"The targets come from the column {clips.target_column}. For no target, give an empty one.")
    if changed := next((phrase for phrase in sorted(spelled) if spelled[phrase] != phrase), None):
        notes.append(f"Targets are spelled as the model writes: {changed!r:.60} is {spelled[changed]!r:.60}.")
    if isinstance(order.attack, _PLAIN):
        notes.append(f"{order.attack.name} ran on the CTC loss. It is a baseline, and evaluate may find far more.")
    names = [clips.names[position] for position in index]
    return SpeechTask(
        subject=Subject(
            order.name, 2, clips.transcripts is not None, sample_names=names, kind="speech", details={"rate": rate}
        ),
        index=index,
        shard_size=1,
        device=recogniser.net.device,
        bounds=BOUNDS,
        target=targets,
        given_target=order.target if _is_one(order.target) else phrases,
        notes=notes,
        ears=Ears(recogniser, probe),
        clips=clips,
        transcripts=clips.transcripts and [clips.transcripts[position] for position in index],
        digest=digest.hexdigest(),
        # The margin is the goal's own gain, which here has the gradient of the CTC loss.
        attack=replace(order.attack, loss="margin") if isinstance(order.attack, _PLAIN) else order.attack,
        effort=order.effort,
        minimal=order.threats[0].eps is None,
    )


def _check_threats(order: Order) -> None:
    for threat in order.threats:
        if isinstance(threat, Loudness):
            continue
        if not isinstance(threat, Linf) or threat.mask is not None or threat.levels is not None:
            raise InputError(
                f"Speech is attacked within Loudness or a plain Linf, and not {threat}. "
                "Give feint.Loudness(-25), or --threat loudness:-25."
            )
        if threat.eps and not 1 / FULL_SCALE <= threat.eps < 1:
            raise InputError(
                f"Waveforms run from -1 to 1 in steps of 1/{FULL_SCALE}, so a budget of {threat.eps:g} in Linf allows "
                f"{'any' if threat.eps >= 1 else 'no'} change. Give one such as 0.002, or 64/{FULL_SCALE}."
            )


def _check_options(order: Order) -> None:
    attack = order.attack
    if attack is not None and type(attack) not in _PLAIN and not isinstance(attack, CarliniWagnerAudio):
        raise InputError(
            f"{attack.name} does not work on speech. Attacks that fit: CarliniWagnerAudio, PGD, BIM, FGSM."
        )
    if isinstance(attack, _PLAIN) and (order.threats[0].eps is None or attack.loss != "ce"):
        raise InputError(
            f"On speech, {attack.name} needs a budget and takes no loss. CarliniWagnerAudio needs neither."
        )
    for name in ("bounds", "mean", "std"):
        if getattr(order, name) is not None:
            raise InputError(f"Waveforms run from -1 to 1, and the model's processor scales them. Leave out {name}.")
    if order.label and order.text:
        raise InputError("A table of clips has one column of transcripts. Name it with --text, and leave out --label.")


def _check_clip(x: Tensor, name: str, recogniser: Recogniser, target: str | None, order: Order) -> None:
    frames, seconds = recogniser.frames(len(x)), len(x) / recogniser.rate
    if frames < 1:
        raise InputError(f"{name} lasts {seconds:.2g} s, which is too short for the model. Remove it.")
    if not peak(x) and isinstance(order.threats[0], Loudness):
        raise InputError(f"{name} is silent, so no change is quieter than it. Remove it, or give a budget in Linf.")
    if target and (needed := frames_for(recogniser.encode(target))) > frames:
        raise InputError(
            f"The target {target!r:.60} needs {needed} of the model's frames, and {name} has {frames} in its "
            f"{seconds:.2g} s. Shorten the target, or give a longer clip."
        )


def _is_one(target: Any) -> bool:
    return target is None or isinstance(target, str)


def _phrases(target: Any, clips: Clips) -> list[str] | None:
    """A target for each clip of the source, if there are any."""
    if clips.targets is not None or target is None:
        return clips.targets
    if isinstance(target, str):
        return [target] * len(clips.sources) if target else None
    is_list = isinstance(target, Sequence | np.ndarray) and all(isinstance(phrase, str) for phrase in target)
    if not is_list or len(target) != len(clips.sources):
        count = counted(len(clips.sources), "clip")
        raise InputError(f"A target is a phrase, or a list with one for each of the {count}, and not {target!r:.60}.")
    return list(map(str, target))


def _placed(recogniser: Recogniser, order: Order) -> Recogniser:
    """On the device that was asked for. The user's own module stays where it is."""
    net, own = recogniser.net, is_pair(order.model)
    device = hardware.destination(order.device, net.device, named=not own)
    if device != net.device:
        recogniser.net = (copy.deepcopy(net) if own else net).to(device)
    return recogniser
