"""Waveforms from WAV files and arrays, and back."""

import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from scipy.io import wavfile
from torch import Tensor

from feint.core.errors import InputError, brief
from feint.core.process_lock import lock_process_state
from feint.core.sound import FULL_SCALE, on_grid

MOST_SECONDS = 60
_MOST_BYTES = 1 << 27
_RATES = range(1_000, 384_001)
_OVERSHOOT = 1.25  # decoders of lossy formats leave peaks a little above full scale
_CUT = f"Cut it into clips of at most {MOST_SECONDS} s."


def read_wav(path: Path) -> tuple[np.ndarray, int]:
    """The samples, shaped (length,) or (length, channels), and their rate."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is larger than {_MOST_BYTES >> 20} MB. {_CUT}")
        with lock_process_state(), warnings.catch_warnings():
            warnings.simplefilter("ignore", wavfile.WavFileWarning)  # about chunks of metadata
            warnings.filterwarnings("error", "Reached EOF", wavfile.WavFileWarning)
            rate, samples = wavfile.read(path)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read {path} ({brief(error)}). Save it again as a PCM WAV file.") from None
    return samples, rate


def write_wav(file: Path | BinaryIO, x: Tensor, rate: int) -> None:
    wavfile.write(file, rate, (on_grid(x) * FULL_SCALE).to(torch.int16).numpy())


def as_waveform(samples: np.ndarray, rate: Any, wanted: int, name: str) -> Tensor:
    """One channel at the rate `wanted`, on the 16-bit grid."""
    if rate not in _RATES:
        raise InputError(f"{name} has a sample rate of {rate!r}. Give one in hertz, from 1,000 to 384,000.")
    if samples.ndim not in (1, 2) or samples.size == 0:
        raise InputError(f"{name} is shaped {samples.shape}, and is no waveform. Correct or remove it.")
    if len(samples) > MOST_SECONDS * rate:
        raise InputError(f"{name} lasts {len(samples) / rate:.0f} s. {_CUT}")
    if samples.dtype.kind in "iu" and samples.itemsize <= 4:
        limits = np.iinfo(samples.dtype)
        samples = (samples - float(limits.min)) / (1 << limits.bits - 1) - 1
    elif samples.dtype.kind not in "fi" or not np.abs(samples).max() <= _OVERSHOOT:
        raise InputError(f"{name} has values that are not numbers from -1 to 1. Scale it, or give it as int16.")
    samples = samples.astype(np.float64).reshape(len(samples), -1).mean(1)
    if rate != wanted:
        from scipy.signal import resample_poly  # slow to import

        samples = resample_poly(samples, wanted, int(rate))
    return on_grid(torch.from_numpy(samples)).float()
