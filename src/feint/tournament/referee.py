"""Playing the matches that a stored tournament lacks."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from feint.core.errors import InputError
from feint.core.progress import Progress
from feint.evaluation.spread.crew import Crew
from feint.io.fingerprint import fingerprint
from feint.tournament import players, scoring
from feint.tournament.dataset import Dataset, read_dataset
from feint.tournament.duel import Duel
from feint.tournament.entries import TRACKS, Attacker, Entry, Program
from feint.tournament.fixtures import Fixture
from feint.tournament.inventory import Inventory
from feint.tournament.matches import Classifying, Crafting, Outcome
from feint.tournament.publishing import publish
from feint.tournament.references import libraries
from feint.tournament.rules import Rules
from feint.tournament.stage import Stage
from feint.tournament.standings import Incident, Standings
from feint.tournament.store import Store, open_store
from feint.tournament.submissions import Roster
from feint.tournament.touring import Tour
from feint.tournament.versions import Versions

_CLEAN = "the clean images"
_CAVEAT = (
    "An attack cannot look inside a defense here, so a good score is no proof of robustness. "
    "feint evaluate measures that."
)
_PROGRAMS = "Entry folders ran as local processes with the user's rights. Their containers were not used."


def hold(
    roster: Roster,
    source: Any,
    rules: Rules,
    out: Path,
    stage: Stage,
    limit: int | None,
    seed: int,
    retry: bool,
    progress: Progress,
    crew: Crew | None = None,
) -> Standings:
    """Check the entries and the data, play here or on the `crew`, and write the results."""
    entries = roster.entries
    check_attacks(entries, may_query=rules.queries is not None)
    with stage.scratch() as folder:
        targeted = any(entry.track == "targeted_attack" for entry in entries)
        data = read_dataset(source, limit, seed, targeted, folder / "clean.zip")
        versions = Versions(stage, rules.seconds(len(data)))
        own = {str(entry): versions.of(entry) for entry in entries if not isinstance(entry.player, Program)}
        standings = Standings(rules.name, len(data), None if rules.queries else rules.eps / 255, rules.queries)
        standings.warnings += roster.warnings
        standings.notes += [_CAVEAT, *[_PROGRAMS] * (len(own) < len(entries)), *data.notes]
        with open_store(out) as store:
            digest = fingerprint((data.digest, json.dumps(data.labels)))
            store.begin({"rules": rules.name, "eps": rules.eps, "queries": rules.queries, "data": digest})
            tour = None if crew is None else Tour(crew, store, versions, libraries(entries), folder)
            referee = Referee(entries, data, rules, stage, store, standings, own, retry, progress, tour)
            referee.play_2017() if rules.queries is None else referee.play_2018(rules.queries)
            publish(standings, store.path)
    return standings


def check_attacks(entries: Sequence[Entry], may_query: bool) -> None:
    for entry in entries:
        if isinstance(entry.player, Attacker):
            try:
                players.check(entry.player, entry.home, may_query)
            except InputError as error:
                raise entry.refusal(error) from None


@dataclass
class Referee:
    entries: Sequence[Entry]
    data: Dataset
    rules: Rules
    stage: Stage
    store: Store
    standings: Standings
    versions: dict[str, str]
    """By `str(entry)`. Those of folders are added here."""
    retry: bool
    progress: Progress
    tour: Tour | None = None
    _settled: int = 0
    _inventories: dict[str, Inventory] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._attacks = [entry for entry in self.entries if entry.track != "defense"]
        self._defenses = [entry for entry in self.entries if entry.track == "defense"]
        self._seconds, self._total = self.rules.seconds(len(self.data)), len(self._attacks) * len(self._defenses)
        self.standings.seconds = {t: {e.name: 0.0 for e in self.entries if e.track == t} for t in TRACKS}
        for entry in self.entries:
            if isinstance(entry.player, Program):
                inventory = Inventory(entry, self.store.inventory(entry), self.store.path)
                self._inventories[str(entry)], self.versions[str(entry)] = inventory, inventory.version

    def play_2017(self) -> None:
        data, delivered, table = self.data, {}, dict[scoring.Side, dict[str, scoring.Facts]]()
        seconds, self._total = self._seconds, self._total + len(self.entries)
        crafting = [
            Fixture(Crafting(attack, data.album, data.targets, self.rules.eps, seconds), [attack], self._aims(attack))
            for attack in self._attacks
        ]
        outcomes = self._settle(crafting)
        against = {fixture.name: self._against(fixture, outcomes[fixture.name].facts) for fixture in crafting}
        outcomes |= self._settle([fixture for fixtures in against.values() for fixture in fixtures])
        # Last, so that no defense has seen the clean images when it meets the examples.
        clean = [Fixture(Classifying(entry, data.album, data.digest, seconds), [entry], "") for entry in self._defenses]
        outcomes |= self._settle(clean)
        for attack, fixture in zip(self._attacks, crafting, strict=True):
            side, made = (attack.track, attack.name), self._enter(fixture, outcomes).facts
            delivered[side] = made["images"]
            if made["clipped"]:
                self.standings.notes.append(f"The {attack} had {made['clipped']:,} images clipped into the budget.")
            table[side] = {defense.name: {"answers": {}, "missing": 0} for defense in self._defenses}
            table[side] |= {met.pair[1].name: self._enter(met, outcomes).facts for met in against[fixture.name]}
        for fixture in clean:
            scoring.note_clean(
                self.standings, data, fixture.pair[0].name, self._enter(fixture, outcomes).facts["answers"]
            )
        scoring.score_2017(self.standings, data, [entry.name for entry in self._defenses], delivered, table)

    def play_2018(self, queries: int) -> None:
        data, table, sound = self.data, dict[scoring.Side, dict[str, scoring.Facts]](), []
        terms = data.album, data.labels, data.targets, queries, self.rules.eps, self._seconds
        rounds = [
            [
                Fixture(Duel(attack, defense, *terms), [attack, defense], self._aims(attack))
                for defense in self._defenses
            ]
            for attack in self._attacks
        ]
        outcomes = self._settle([fixture for fixtures in rounds for fixture in fixtures])
        for attack, fixtures in zip(self._attacks, rounds, strict=True):
            duels = {fixture.pair[1].name: self._enter(fixture, outcomes) for fixture in fixtures}
            table[attack.track, attack.name] = {name: outcome.facts for name, outcome in duels.items()}
            if not any(outcome.turns[0].faults for outcome in duels.values()):
                sound.append((attack.track, attack.name))
        names = [entry.name for entry in self._defenses]
        for name in names:
            scoring.note_clean(self.standings, data, name, next(iter(table.values()))[name]["answers"])
        scoring.score_2018(self.standings, names, table, sound)

    def _aims(self, attack: Entry) -> str:
        return fingerprint(json.dumps(self.data.targets)) if attack.track == "targeted_attack" else ""

    def _against(self, crafting: Fixture, made: scoring.Facts) -> list[Fixture]:
        """Each defense on an attack's examples, if it made any."""
        album, digest = self.store.album(crafting.name), made["digest"]
        return [
            Fixture(Classifying(defense, album, digest, self._seconds), [*crafting.pair, defense], digest)
            for defense in self._defenses * bool(made["images"])
        ]

    def _settle(self, fixtures: Sequence[Fixture]) -> dict[str, Outcome]:
        """By name, the stored outcomes, and new ones for the rest. These matches do not depend on each other."""
        store, outcomes = self.store, {}
        for fixture in fixtures:
            outcome = store.read(fixture.name, self._key(fixture), fixture.match.seconds)
            if outcome is not None and not (self.retry and any(turn.faults for turn in outcome.turns)):
                outcomes[fixture.name] = outcome
        self._settled += len(outcomes)
        new = [fixture for fixture in fixtures if fixture.name not in outcomes]

        def begin(fixture: Fixture) -> None:
            self.progress(str(fixture), self._settled / self._total)
            store.forget(fixture.name)

        for fixture, outcome in (self.tour.play if self.tour and new else self._play)(new, begin):
            store.write(fixture.name, self._key(fixture), fixture.match.seconds, fixture.match.entries, outcome)
            outcomes[fixture.name] = replace(outcome, turns=[replace(turn, log=b"") for turn in outcome.turns])
            self.standings.played += 1
            self._settled += 1
        return outcomes

    def _play(self, fixtures: Sequence[Fixture], begin: Callable[[Fixture], None]) -> Iterator[tuple[Fixture, Outcome]]:
        for fixture in fixtures:
            begin(fixture)
            with ExitStack() as watched:
                for inventory in filter(None, (self._inventories.get(str(entry)) for entry in fixture.match.entries)):
                    watched.enter_context(inventory.playing())
                outcome = fixture.match.play(self.stage, self.store.album(fixture.name))
            yield fixture, outcome

    def _key(self, fixture: Fixture) -> list[str]:
        return [fixture.given, *(self.versions[str(entry)] for entry in fixture.match.entries)]

    def _enter(self, fixture: Fixture, outcomes: dict[str, Outcome]) -> Outcome:
        """Put a match's times and faults in the standings."""
        store, standings, match, pair, name = self.store, self.standings, fixture.match, fixture.pair, fixture.name
        outcome = outcomes[name]
        standings.matches += 1
        for entry, turn in zip(match.entries, outcome.turns, strict=True):
            standings.seconds[entry.track][entry.name] += turn.seconds
            if turn.faults:
                alone = _CLEAN if entry.track == "defense" else None
                against = next((other.name for other in pair if other is not entry), alone)
                log = store.log(name, entry).relative_to(store.path).as_posix()
                standings.incidents.append(Incident(entry.track, entry.name, against, turn.faults, log))
        return outcome
