"""What the referee adds to its entries' own time.

python benchmarks/tournament.py MATERIAL, where MATERIAL/nips2017 is the competition's development set.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples" / "tournament-digits"
PHOTOS = ROOT / "examples" / "tournament-nips2017" / "entries.toml"
DIGIT_DATA = ROOT / "src" / "feint" / "demo" / "assets" / "digits-test.npz"


def feint(*words: object) -> tuple[float, str]:
    """The wall time of the whole command, and its output."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "feint", "tournament", *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def measure(title: str, out: Path, *words: object) -> dict:
    wall, output = feint(*words, "--out", out, "--json")
    standings = json.loads(output)
    if standings["incidents"]:
        sys.exit(f"An entry failed in {title}:\n{(out / standings['incidents'][0]['log']).read_text()}")
    # With every match stored, what is left is the start, the data, the checks and the report.
    fixed, _ = feint(*words, "--out", out)
    own = sum(seconds for track in standings["seconds"].values() for seconds in track.values())
    cells = [f"{wall:.1f}", f"{own:.1f}", f"{wall - own:.1f}", f"{wall / own - 1:.1%}"]
    cells += [f"{fixed:.1f}", f"{(wall - fixed) / own - 1:.1%}"]
    print(f"| {title} | {standings['samples']} | {standings['matches']} | {' | '.join(cells)} |", flush=True)
    return standings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--images", type=int, default=8, help="for the NIPS 2017 example")
    parser.add_argument("--quick", action="store_true", help="only check that it runs, without the hub models")
    arguments = parser.parse_args()
    few = ["--limit", 5] * arguments.quick
    with TemporaryDirectory() as name:
        scratch = Path(name)
        print("| Tournament | Images | Matches | Wall, s | Entries, s | Referee, s | Adds | Start, s | Adds after it |")
        print("|---" * 9 + "|")
        digits = [DIGIT_DATA, "--eps", "51/255", "--limit", 200, *few]
        measure("Digits, 2017", scratch / "a", DIGITS / "nips2017.toml", *digits)
        duels = [DIGIT_DATA, "--rules", "nips2018", "--limit", 50, *few, *["--queries", 50] * arguments.quick]
        measure("Digits, 2018", scratch / "b", DIGITS / "nips2018.toml", *duels)
        if arguments.quick:
            return
        feint(DIGITS / "nips2017.toml", "--export", scratch / "folders")
        measure("Digits, 2017, exported as folders", scratch / "c", scratch / "folders", *digits)
        photos = [arguments.material / "nips2017", "--eps", "16/255", "--limit", arguments.images]
        standings = measure("NIPS 2017 images, hub models", scratch / "d", PHOTOS, *photos)
    print("\n| Track | Entry | Score | Of |\n|---|---|---|---|")
    for track, scores in standings["scores"].items():
        for entry, score in scores.items():
            print(f"| {track.replace('_', ' ')} | {entry} | {score} | {standings['possible'][track]} |")


if __name__ == "__main__":
    main()
