from pathlib import Path

import speaking
from scipy.io import wavfile


def prepare():
    pair, clip = speaking.recogniser("facebook/wav2vec2-base-960h"), speaking.clip(0, 2400) // 4
    clip[0] = 20_000  # a click, which widens a budget in decibels enough for a model with random weights
    Path("clips").mkdir()
    wavfile.write("clips/one.wav", speaking.RATE, clip)
    Path("clips/transcripts.tsv").write_text(f"file\ttranscript\none.wav\t{speaking.transcribe(pair, clip)}\n")


def check(names):
    assert names["result"].rows.record[0]["attacked"][-1]["text"] == "HELLO"
    assert names["rate"].clean == 0 < names["rate"].attacked[-1]
    assert "OPEN THE DOOR" in Path("door/adversarial/transcripts.csv").read_text()
