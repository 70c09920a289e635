"""The files that people and programs read: the 2017 tables, the standings as JSON, and the leaderboard."""

import json
from pathlib import Path

import feint
from feint.core import atomic
from feint.core.export import csv_text
from feint.core.text import duration
from feint.report.page import template
from feint.tournament.standings import TITLES, Standings

PAGE = "leaderboard.html"
_MATRICES = {
    "accuracy_on_attacks": ("attack", "Right labels on each attack's images"),
    "accuracy_on_targeted_attacks": ("targeted_attack", "Right labels on each targeted attack's images"),
    "hit_target_class": ("targeted_attack", "Hits on the target class"),
    "distance_on_attacks": ("attack", "Median L2 distance to a wrong label"),
    "distance_on_targeted_attacks": ("targeted_attack", "Median L2 distance to the target class"),
}


def publish(standings: Standings, folder: Path) -> None:
    files = {PAGE: leaderboard(standings), "standings.json": json.dumps(standings.to_dict(), indent=1) + "\n"}
    for track, scores in standings.scores.items():
        heading = ["DefenseName" if track == "defense" else "AttackName", "Score"]
        files[f"{track}_ranking.csv"] = csv_text([heading, *scores.items()])
    defenses = sorted(standings.scores["defense"])
    for stem, matrix in standings.matrices.items():
        rows: list[list[str | float]] = [
            [attack, *(row[defense] for defense in defenses)] for attack, row in matrix.items()
        ]
        files[f"{stem}.csv"] = csv_text([["", *defenses], *rows])
    for name, text in files.items():
        atomic.write_text(folder / name, text)


def leaderboard(standings: Standings) -> str:
    matrices = [
        {
            "track": _MATRICES[stem][0],
            "title": _MATRICES[stem][1],
            "rows": matrix,
            "most": standings.samples if standings.possible else max(max(row.values()) for row in matrix.values()),
        }
        for stem, matrix in standings.matrices.items()
        if matrix
    ]
    return template(PAGE).render(
        standings=standings, titles=TITLES, matrices=matrices, duration=duration, version=feint.__version__
    )
