"""What an exported folder runs: `python -m feint.tournament FOLDER INPUT_DIR OUTPUT [EPS]`."""

import os
import sys
from pathlib import Path

from feint.tournament import parcels, players
from feint.tournament.entries import Defender

if __name__ == "__main__":
    with players.refusals():
        folder, words = Path(sys.argv[1]).absolute(), sys.argv[2:]
        player, home = parcels.read_parcel(folder)
        player = player or parcels.unpickled(folder)
        wanted = ["INPUT_DIR", "OUTPUT_FILE"] if isinstance(player, Defender) else ["INPUT_DIR", "OUTPUT_DIR", "EPS"]
        if len(words) != len(wanted):
            sys.exit(f"Usage: run.sh {' '.join(wanted)}")
        words[:2] = [str(Path(word).absolute()) for word in words[:2]]
        os.chdir(home)
        players.perform(player, words)
