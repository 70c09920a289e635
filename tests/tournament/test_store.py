import json
import os
import subprocess
import time

import pytest

from feint import InputError


@pytest.fixture
def pair(arena):
    arena.add("a", "attack", arena.COPY)
    arena.add("d", "defense", arena.FIRST_CLASS)
    return arena


def test_only_new_and_changed_entries_play(pair):
    assert [pair.play().played, pair.play().played] == [3, 0]
    pair.add("e", "defense", pair.FIRST_CLASS)
    assert pair.play().played == 2
    pair.add("a", "attack", pair.COPY)  # written again, and the same
    assert pair.play().played == 0
    (pair.entries / "a" / "weights").write_text("new")  # the same images, so the defenses need not see them again
    assert pair.play().played == 1
    pair.add("a", "attack", pair.paint(255))
    assert pair.play().played == 3
    pair.add("e", "defense", pair.READ)
    standings = pair.play()
    assert standings.played == 2 and standings.scores["defense"] == {"d": 2, "e": 0}


def test_what_an_entry_writes_in_its_folder_is_no_change_unless_it_is_code(pair):
    pair.add("d", "defense", f"date +%N >> runs.log; {pair.FIRST_CLASS}")
    assert [pair.play().played, pair.play().played] == [3, 0]
    pair.add("a", "attack", f"echo '#' >> helper.py; {pair.COPY}")
    assert [pair.play().played, pair.play().played] == [1, 1]


def test_failures_stand_until_a_retry_or_another_limit(pair):
    mended = pair.root / "mended"
    pair.add("a", "attack", f"test -f {mended} || sleep 600; {pair.COPY}")
    pair.add("d", "defense", "exit 1")
    assert pair.play(time_limit=0.3).uncounted["attack"] == ["a"]
    mended.touch()
    assert pair.play(time_limit=0.3).played == 0
    assert pair.play().uncounted["attack"] == []
    assert [pair.play(time_limit=400).played, pair.play(retry=True).played] == [0, 2]


def test_damaged_matches_are_played_again(pair):
    first = pair.play()
    next(pair.out.glob("matches/a-vs-d.*")).write_text("{")
    next(pair.out.glob("examples/*")).unlink()
    again = pair.play()
    assert again.played == 2 and again.scores == first.scores


def test_another_tournament_is_refused_and_nothing_changes(pair):
    pair.play()
    before = {path: path.read_bytes() for path in pair.out.rglob("*") if path.is_file()}
    for options, cause in [({"eps": 8}, "eps"), ({"data": (pair.x, pair.y[::-1])}, "data"), ({"limit": 3}, "data")]:
        with pytest.raises(InputError, match=f"differs in: {cause}"):
            pair.play(**options)
    assert {path: path.read_bytes() for path in pair.out.rglob("*") if path.is_file()} == before
    (pair.out / "tournament.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer feint"):
        pair.play()
    (pair.out / "tournament.json").unlink()
    with pytest.raises(InputError, match="holds other files"):
        pair.play()


def test_a_killed_tournament_ends_its_entries_and_resumes(pair):
    pid, scratch = pair.root / "pid", pair.root / "scratch"
    scratch.mkdir()
    pair.add("d", "defense", f"test -f {pid} || {{ echo $$ > {pid}.x; mv {pid}.x {pid}; sleep 600; }}; {pair.READ}")
    with subprocess.Popen(pair.command(), stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)}) as referee:
        try:
            while not pid.exists():
                assert referee.poll() is None, referee.stderr.read()
                time.sleep(0.02)
            with pytest.raises(InputError, match="in progress"):
                pair.play()
        finally:
            referee.kill()
        referee.stderr.read()  # open until the host has cleared up
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)
    assert list(scratch.glob("feint-*")) == []
    standings = pair.play()
    assert standings.played == 2 and standings.scores["defense"] == {"d": 6} and standings.incidents == []
