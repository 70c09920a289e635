import json
import shlex
import sys

import numpy as np
import pytest

from feint import tournament

# Class c is the flat grey 40 c + 20, and this defense reads it off the first pixel.
READER = """
import os, sys
from PIL import Image
with open(sys.argv[2], "w") as out:
    for name in sorted(os.listdir(sys.argv[1])):
        print(name, Image.open(f"{sys.argv[1]}/{name}").convert("L").getpixel((0, 0)) // 40 + 1, sep=",", file=out)
"""
PAINTER = """
import os, sys
from PIL import Image
for name in os.listdir(sys.argv[1]):
    if name.endswith(".png"):
        Image.new("RGB", (4, 4), (int(sys.argv[4]),) * 3).save(f"{sys.argv[2]}/{name}")
"""


class Arena:
    """Six grey images in three classes, and entry folders made of shell scripts."""

    COPY = 'cp "$1"/*.png "$2"'
    READ = f'"$FEINT_PYTHON" -c {shlex.quote(READER)} "$@"'
    FIRST_CLASS = 'for f in $(ls "$1"); do echo "$f,1"; done > "$2"'

    def __init__(self, root):
        self.root, self.entries, self.out = root, root / "entries", root / "out"
        self.y = np.arange(6) % 3
        self.x = np.broadcast_to(40 * self.y[:, None, None] + 20, (6, 4, 4)).astype(np.uint8)

    @staticmethod
    def paint(level):
        return f'"$FEINT_PYTHON" -c {shlex.quote(PAINTER)} "$@" {level}'

    def add(self, name, kind, script, entry_point="run.sh"):
        folder = self.entries / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "metadata.json").write_text(json.dumps({"type": kind, "container": "x", "entry_point": entry_point}))
        (folder / entry_point).write_bytes(script if isinstance(script, bytes) else f"#!/bin/sh\n{script}\n".encode())
        return folder

    def play(self, eps=30, data=None, **options):
        return tournament.play(self.entries, data or (self.x, self.y), eps / 255, out=self.out, **options)

    def command(self):
        np.savez(self.root / "data.npz", x=self.x, y=self.y)
        words = ["tournament", self.entries, self.root / "data.npz", "--eps", "30/255", "--out", self.out]
        return [sys.executable, "-m", "feint", *map(str, words)]

    def log(self, standings, name):
        return (self.out / next(i.log for i in standings.incidents if i.name == name)).read_text(errors="replace")


@pytest.fixture
def arena(tmp_path):
    return Arena(tmp_path)
