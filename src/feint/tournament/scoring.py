"""From the facts of the matches to the scores, under each set of rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feint.core.chance import mismatch
from feint.tournament.dataset import Dataset
from feint.tournament.entries import TRACKS, Track
from feint.tournament.standings import Matrix, Standings

Facts = Mapping[str, Any]
Side = tuple[Track, str]
"""An attack's track and name."""
Table = Mapping[Side, Mapping[str, Facts]]
"""By attack, then by defense."""


def score_2017(
    standings: Standings, data: Dataset, defenses: Sequence[str], delivered: Mapping[Side, int], table: Table
) -> None:
    """A defense scores its right labels, an attack the wrong ones, and a targeted attack its hits.

    Only opponents that answered for every image count. An image that an attack did not deliver earns it nothing.
    """

    def hits(classes: Mapping[str, int]) -> Callable[[Facts], int]:
        return lambda facts: sum(answer == classes[name] for name, answer in facts["answers"].items())

    right = {track: _matrix(table, track, hits(data.labels)) for track in TRACKS[:2]}
    on_target = _matrix(table, "targeted_attack", hits(data.targets))
    attacks = [side for side in table if delivered[side] == len(data)]
    counted = [name for name in defenses if not any(row[name]["missing"] for row in table.values())]
    scores: dict[Track, dict[str, float]] = {
        "attack": {a: sum(delivered["attack", a] - row[d] for d in counted) for a, row in right["attack"].items()},
        "targeted_attack": {a: sum(row[d] for d in counted) for a, row in on_target.items()},
        "defense": {d: sum(right[track][a][d] for track, a in attacks) for d in defenses},
    }
    standings.scores = {track: _ranked(scores[track], highest_first=True) for track in TRACKS}
    standings.possible = {track: len(data) * len(attacks if track == "defense" else counted) for track in TRACKS}
    standings.matrices = {
        "accuracy_on_attacks": right["attack"],
        "accuracy_on_targeted_attacks": right["targeted_attack"],
        "hit_target_class": on_target,
    }
    _note_absent(standings, attacks, counted)


def score_2018(standings: Standings, defenses: Sequence[str], table: Table, sound: Sequence[Side]) -> None:
    """An attack scores its median distance over images and models; a model the median of each image's least.

    A model that stops answering has, by the rules, been fooled at distance 0, and then counts for no attack.
    """
    counted = [name for name in defenses if all(row[name]["answered"] for row in table.values())]
    scores: dict[Track, dict[str, float]] = {track: {} for track in TRACKS}
    for (track, name), row in table.items():
        distances = [row[d]["distances"] for d in counted] or row[defenses[0]]["farthest"]
        scores[track][name] = float(np.median(distances))
    for name in defenses:
        least = np.min([row[name]["wrong_distances"] for row in table.values()], 0)
        scores["defense"][name] = float(np.median(least)) if name in counted else 0.0
    standings.scores = {track: _ranked(scores[track], highest_first=track == "defense") for track in TRACKS}

    def median(facts: Facts) -> float:
        return float(np.median(facts["distances"])) if facts["answered"] else 0.0

    standings.matrices = {f"distance_on_{track}s": _matrix(table, track, median) for track in TRACKS[:2]}
    _note_absent(standings, sound, counted)


def note_clean(standings: Standings, data: Dataset, defense: str, answers: Mapping[str, int]) -> None:
    """A defense that is set up wrongly loses, and flatters every attack, so say if it looks that way."""
    labels = np.array(list(data.labels.values()))
    predictions = np.array([answers.get(name, -1) for name in data.labels])
    standings.clean_accuracy[defense] = float((labels == predictions).mean())
    if len(answers) > 4 and (predictions == labels - 1).mean() > 0.5:
        standings.warnings.append(
            f"The defense {defense} seems to count classes from 0, or the data from 1. A defense's file has labels "
            "from 1, and data has them from 0 unless their column is TrueLabel."
        )
    elif warning := mismatch(labels, predictions, data.classes):
        standings.warnings.append(f"The defense {defense}: {warning}")


def _matrix(table: Table, track: Track, cell: Callable[[Facts], float]) -> Matrix:
    rows = {name: row for (kind, name), row in table.items() if kind == track}
    return {name: {defense: cell(facts) for defense, facts in row.items()} for name, row in rows.items()}


def _ranked(scores: dict[str, float], highest_first: bool) -> dict[str, float]:
    return dict(sorted(scores.items(), key=lambda pair: pair[1], reverse=highest_first))


def _note_absent(standings: Standings, attacks: Sequence[Side], defenses: Sequence[str]) -> None:
    whole = {*attacks, *(("defense", name) for name in defenses)}
    standings.uncounted = {t: [name for name in standings.scores[t] if (t, name) not in whole] for t in TRACKS}
    if not attacks:
        standings.warnings.append("No attack finished, so the defenses' scores say nothing.")
    if not defenses:
        standings.warnings.append("No defense answered for every image, so the attacks' scores say nothing.")
