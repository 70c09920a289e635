"""What the tests of several devices and of a cluster share."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn


def convolutional(seed=0):
    """Large enough to get a twin, whose trial is a pass that every worker makes."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)).eval()


def assert_same(result, expected):
    np.testing.assert_equal(vars(result.rows), vars(expected.rows))
    assert all(torch.equal(*pair) for pair in zip(examples(result), examples(expected), strict=True))
    assert [shown.row for shown in result.gallery] == [shown.row for shown in expected.gallery]
    assert (result.notes, result.checks) == (expected.notes, expected.checks)


def examples(result):
    return result.examples() if callable(result.examples) else result.examples


class Watched(nn.Module):
    """On a worker it signs the folder, and dies on the `fatal` sample while there are `lives` to take."""

    def __init__(self, net, folder, fatal=None, lives=0):
        super().__init__()
        self.net, self.folder, self.fatal, self.lives = net, str(folder), fatal, lives

    def forward(self, x):
        fatal = self.fatal is not None and (x == self.fatal).flatten(1).all(1).any()
        if sys.argv[0].endswith("worker.py"):
            folder = Path(self.folder)
            (folder / f"{os.getpid()}.pid").touch()
            if fatal:
                if (folder / "stall").exists():
                    time.sleep(600)
                if len(list(folder.glob("*.died"))) < self.lives:
                    (folder / f"{os.getpid()}.died").touch()
                    os.kill(os.getppid() if (folder / "parent").exists() else os.getpid(), 9)
                    time.sleep(600)
        return self.net(x)


def workers(folder):
    return [int(path.stem) for path in Path(folder).glob("*.pid")]


def soon(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def folder_entries(root):
    """Two attacks and two defenses in the 2017 format. One reads a file of its own, and one fails."""
    scripts = {
        "copy": ("attack", 'cp "$1"/*.png "$2"'),
        "idle": ("attack", "exit 3"),
        "first": ("defense", 'for f in $(ls "$1"); do echo "$f,$(cat kept/label)"; done > "$2"'),
        "second": ("defense", 'for f in $(ls "$1"); do echo "$f,2"; done > "$2"'),
    }
    for name, (kind, script) in scripts.items():
        (root / name / "kept").mkdir(parents=True)
        (root / name / "kept/label").write_text("1")
        (root / name / "metadata.json").write_text(json.dumps({"type": kind, "entry_point": "run.sh"}))
        (root / name / "run.sh").write_text(f"#!/bin/sh\n{script}\n")
    return {name: root / name for name in scripts}


def assert_same_standings(standings, expected):
    ours, theirs = ({**vars(one), "seconds": None} for one in (standings, expected))
    np.testing.assert_equal(ours, theirs)
    assert standings.played == standings.matches > 0
