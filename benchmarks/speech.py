"""Targeted attacks on wav2vec2, checked on the saved files, beside a plain PyTorch loop.

python benchmarks/speech.py MATERIAL
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile
from torch.nn import functional
from transformers import AutoModelForCTC, AutoProcessor

import feint

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000


def transcribe(net, processor, samples: np.ndarray) -> str:
    inputs = processor(samples / 32768, sampling_rate=RATE, return_tensors="pt").to(net.device)
    with torch.no_grad():
        return processor.decode(net(**inputs).logits[0].argmax(1))


def plain_loop(net, processor, samples: np.ndarray, target: str, db: float, steps: int) -> tuple[int, str]:
    """Adam on the CTC loss, as in the paper, with frozen weights. The steps that it took, and where it ended."""
    x = torch.tensor(samples / 32768, dtype=torch.float32, device=net.device)[None]
    labels = torch.tensor([processor.tokenizer(target).input_ids], device=net.device)
    eps, change = float(x.abs().max()) * 10 ** (db / 20), torch.zeros_like(x, requires_grad=True)
    optimiser = torch.optim.Adam([change], lr=0.1 * eps)
    for step in range(1, steps + 1):
        output = net(functional.layer_norm(x + change, x.shape[1:], eps=1e-7), labels=labels)
        if (text := processor.decode(output.logits[0].argmax(1))) == target:
            return step, text
        optimiser.zero_grad()
        output.loss.backward()
        optimiser.step()
        change.data.clamp_(-eps, eps)
    return steps, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--start", type=float, default=0, help="where to cut the clips from, in seconds")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--words", type=int, default=5)
    parser.add_argument("--db", type=float, default=-25)
    parser.add_argument("--plain-steps", type=int, default=48, help="the most for the plain loop, on the first clip")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    folder, first = options.material / "librispeech", int(options.start * RATE)
    with (folder / "transcripts.tsv").open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    net = AutoModelForCTC.from_pretrained(MODEL).to(options.device).requires_grad_(False)
    processor = AutoProcessor.from_pretrained(MODEL)
    clips = [wavfile.read(folder / row["file"])[1][first : first + int(options.seconds * RATE)] for row in rows]
    targets = [" ".join(row["attack_target"].split()[: options.words]) for row in rows]

    def report(*cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    report("Clip", "Search", "Target", "Transcript", "Peak", "Gradients", "Processor seconds", "For each gradient")
    report(*["---"] * 4, *["---:"] * 4)
    for row, clip, target in zip(rows, clips, targets, strict=True):
        with tempfile.TemporaryDirectory() as out:
            started = time.process_time()
            result = feint.evaluate((net, processor), [clip], feint.Loudness(options.db), target=target, out=out)
            seconds, steps = time.process_time() - started, result.cost.backward
            saved = wavfile.read(Path(out, "adversarial", "clip-0.wav"))[1].astype(float)
        db = 20 * np.log10(np.abs(saved - clip).max() / np.abs(clip.astype(float)).max())
        text = transcribe(net, processor, saved)
        figures = f"{db:.2f} dB", steps, f"{seconds:.0f}", f"{seconds / steps:.2f}"
        report(Path(row["file"]).stem, "feint", target, "the target" if text == target else text, *figures)
    if options.plain_steps:
        started = time.process_time()
        steps, text = plain_loop(net, processor, clips[0], targets[0], options.db, options.plain_steps)
        seconds = time.process_time() - started
        figures = f"{options.db:.2f} dB", steps, f"{seconds:.0f}", f"{seconds / steps:.2f}"
        text = "the target" if text == targets[0] else text
        report(Path(rows[0]["file"]).stem, "plain loop", targets[0], text, *figures)


if __name__ == "__main__":
    main()
