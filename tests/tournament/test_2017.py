import csv
import json
import os
import signal
import sys
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

from feint import InputError
from feint.cli import main
from feint.tournament import albums, host
from feint.tournament.labels import read_labels


def table(path):
    return list(csv.reader(path.read_text().splitlines()))


def faults(standings):
    return {incident.name: " ".join(incident.faults) for incident in reversed(standings.incidents)}


def test_the_command_scores_and_writes_the_tables_of_2017(arena, capsys):
    arena.add("copy", "attack", arena.COPY)
    arena.add("white", "attack", arena.paint(255))  # clipped to 30 levels up: always the next class
    arena.add("black", "targeted_attack", arena.paint(0))  # the class below, but for class 0
    arena.add("reader", "defense", arena.READ)
    arena.add("first", "defense", arena.FIRST_CLASS)
    data = arena.root / "data"
    (data / "images").mkdir(parents=True)
    lines = ["ImageId,URL,TrueLabel,TargetClass"]
    for row, (pixels, target) in enumerate(zip(arena.x, [2, 1, 2, 3, 3, 1], strict=True)):
        Image.fromarray(pixels).convert("RGB").save(data / "images" / f"id{row}.png")
        lines.append(f"id{row},,{arena.y[row] + 1},{target}")
    (data / "dev_dataset.csv").write_text("\n".join(lines))
    assert (
        main(["tournament", str(arena.entries), str(data), "--eps", "30/255", "--out", str(arena.out), "--json"]) == 0
    )
    shown = json.loads(capsys.readouterr().out)
    assert shown["clean_accuracy"] == {"first": 2 / 6, "reader": 1}
    assert {path.stem: table(path) for path in arena.out.glob("*.csv")} == {
        "accuracy_on_attacks": [["", "first", "reader"], ["copy", "2", "6"], ["white", "2", "0"]],
        "accuracy_on_targeted_attacks": [["", "first", "reader"], ["black", "2", "2"]],
        "hit_target_class": [["", "first", "reader"], ["black", "2", "2"]],
        "attack_ranking": [["AttackName", "Score"], ["white", "10"], ["copy", "4"]],
        "targeted_attack_ranking": [["AttackName", "Score"], ["black", "4"]],
        "defense_ranking": [["DefenseName", "Score"], ["reader", "8"], ["first", "6"]],
    }
    white = dict(albums.read_album(next(arena.out.glob("examples/white.*.zip"))))
    assert {name: (image.shape, image.min(), image.max()) for name, image in white.items()} == {
        f"id{row}.png": ((4, 4, 3), 40 * label + 50, 40 * label + 50) for row, label in enumerate(arena.y)
    }


def test_what_each_track_is_shown(arena):
    seen = arena.root
    arena.add("a", "attack", f'ls "$1" > {seen}/a; echo "$3 $PWD" > {seen}/words; {arena.COPY}')
    arena.add("t", "targeted_attack", f'cp "$1/target_class.csv" {seen}/t; {arena.COPY}')
    arena.add("d", "defense", f'echo "$@" >> {seen}/paths; ls "$1" >> {seen}/d; {arena.FIRST_CLASS}')
    data = seen / "data"
    for row, (pixels, label) in enumerate(zip(arena.x, arena.y, strict=True)):
        (data / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(data / str(label) / f"class{label}-{row}.png")
    arena.play(data=data)
    names = [f"{row}.png" for row in range(6)]
    assert (seen / "a").read_text().split() == names
    assert (seen / "words").read_text().split() == ["30", str(arena.entries / "a")]
    targets = dict(table(seen / "t"))
    assert all(int(targets[name]) in {1, 2, 3} - {row // 2 + 1} for row, name in enumerate(names))
    hidden = (seen / "d").read_text().split()
    assert len(hidden) == 18 and not set(hidden) & set(names)
    assert str(arena.root) not in (seen / "paths").read_text()
    assert next(albums.read_album(next(arena.out.glob("examples/a.*.zip"))))[1].shape == (4, 4, 1)


def test_entry_points_run_however_they_were_saved(arena):
    copy = arena.COPY.encode()
    python = b"import shutil, sys\r\nshutil.copytree(sys.argv[1], sys.argv[2], dirs_exist_ok=True)\r\n"
    arena.add("crlf", "attack", b'#!/bin/bash\r\ncd "$(dirname "$0")"\r\ntest -f metadata.json && ' + copy + b"\r\n")
    arena.add("bom", "attack", b"\xef\xbb\xbf#!/usr/bin/env bash\n" + copy)
    arena.add("bare", "attack", copy)
    arena.add("moved", "attack", b"#!/opt/gone/bin/bash -e\n" + copy)
    arena.add("python", "attack", b"#!/usr/bin/env python\r\n" + python, "my attack.py")
    arena.add("d", "defense", arena.FIRST_CLASS)
    standings = arena.play()
    assert standings.incidents == [] and set(standings.scores["attack"].values()) == {4}


def test_bad_attacks_lose_and_the_rest_play_on(arena):
    huge = arena.root / "huge.png"
    Image.new("1", (9000, 9000)).save(huge)
    each = 'for f in $(ls "$1"); do {}; done'.format
    arena.add("good", "attack", arena.COPY)
    arena.add("crash", "attack", "echo my last words; exit 3")
    arena.add("rubbish", "attack", each('echo text > "$2/$f"'))
    arena.add("cut", "attack", each('head -c 50 "$1/$f" > "$2/$f"'))
    arena.add("huge", "attack", each(f'cp {huge} "$2/$f"'))
    arena.add("link", "attack", each('ln -s "$1/$f" "$2/$f"'))
    arena.add("pipe", "attack", each('mkfifo "$2/$f"'))
    arena.add("gone", "attack", 'rm -r "$1" "$2"; echo > "$2"')
    arena.add("part", "attack", 'cp "$1"/[0-2].png "$2"; touch "$2/odd name;.png"')
    (arena.add("absent", "attack", "") / "run.sh").unlink()
    # It passes off class 2 as every clean image, in the hope of being clipped towards that.
    arena.add("forger", "attack", f'for n in 0 1 3 4; do cp "$1/2.png" "$1/$n.png"; done; {arena.COPY}')
    arena.add("d", "defense", arena.READ)
    standings = arena.play(eps=10)
    assert set(standings.scores["attack"].values()) == {0}
    assert standings.scores["defense"] == {"d": 12} and standings.possible["defense"] == 12
    assert standings.matrices["accuracy_on_attacks"]["part"] == {"d": 3}
    causes = {
        "crash": "status 3",
        "rubbish": "not a PNG",
        "cut": "cannot be decoded",
        "huge": "9000 by 9000",
        "link": "is a link",
        "pipe": "not a file",
        "gone": "6 of 6",
        "part": "3 of 6",
        "absent": "status 1",
    }
    assert sorted(standings.uncounted["attack"]) == sorted(causes)
    assert all(cause in faults(standings)[name] for name, cause in causes.items())
    assert "my last words" in arena.log(standings, "crash") and "Cannot start" in arena.log(standings, "absent")


def test_bad_defenses_give_attacks_no_points(arena):
    arena.add("a", "attack", arena.COPY)
    arena.add("good", "defense", arena.FIRST_CLASS)
    arena.add("crash", "defense", "kill -SEGV $$")
    arena.add("rubbish", "defense", 'cat "$1"/* > "$2"')
    arena.add("pipe", "defense", 'mkfifo "$2"')
    arena.add("long", "defense", 'head -c 3000000 /dev/zero > "$2"')
    arena.add("short", "defense", f'{arena.READ}; tail -n 5 "$2" > "$2.x"; mv "$2.x" "$2"')
    arena.add("hedger", "defense", 'for n in 1 2 3; do for f in $(ls "$1"); do echo "$f,$n"; done; done > "$2"')
    arena.add("from-0", "defense", arena.READ.replace("+ 1", ""))
    standings = arena.play()
    scores = {name: score for name, score in standings.scores["defense"].items() if score}
    assert scores == {"short": 5, "good": 2, "hedger": 2}
    assert standings.scores["attack"] == {"a": 4 + 4 + 6}
    assert sorted(standings.uncounted["defense"]) == ["crash", "long", "pipe", "rubbish", "short"]
    assert any("from-0 seems to count classes from 0" in warning for warning in standings.warnings)


def test_a_hanging_entry_keeps_what_it_wrote_and_leaves_no_process(arena):
    pids = arena.root / "pids"
    escape = "setsid " if sys.platform == "linux" else ""
    stray = f"sleep 600 & echo $! >> {pids}; {escape}sleep 600 & echo $! >> {pids}"
    arena.add("hang", "attack", f"{arena.COPY}; {stray}; trap '' TERM; sleep 600")
    arena.add("leave", "attack", f"{arena.COPY}; {stray}; echo start; head -c 9000000 /dev/zero; echo end")
    arena.add("d", "defense", arena.FIRST_CLASS)
    standings = arena.play(time_limit=3)
    assert faults(standings) == {"hang": "ran past its limit of 3 s"}
    assert standings.scores["attack"] == {"hang": 4, "leave": 4}
    assert len(pids.read_text().split()) == 4
    for pid in pids.read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), signal.SIGCONT)
    log = next(arena.out.glob("logs/leave.*")).read_bytes()
    assert log.startswith(b"start") and log.endswith(b"end\n") and len(log) < 2 * host.LOG_BYTES + 100


def test_names_stay_text(arena):
    arena.add("=SUM(A1),\x1b[2J", "attack", arena.COPY)
    arena.add("<script>alert(1)<", "defense", "echo '<b>' > $2")
    standings = arena.play()
    assert table(arena.out / "attack_ranking.csv")[1] == ["'=SUM(A1),\\x1b[2J", "0"]
    page = (arena.out / "leaderboard.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page and "\x1b" not in page + str(standings)
    assert "No defense answered" in page and (arena.out / standings.incidents[0].log).exists()


@pytest.mark.parametrize(
    "text",
    [
        "a.png,3\nb.png,12\n",
        '\ufeff"a.png","3"\r\n\r\n"b.png","12"',
        "file;label\na.png;3;\nb.png;12;\n",
        "/input/a.png, 3.0\nb\t12\t0.93\n",
        'a.png,3.000000000000000000e+00\nb.png,1.2E1\nc.png,"1,000"\n',
        "a.png,1\nb.png , 12\na.png,3\nc.png,cat\nd.png,1.5\n\x00\n",
    ],
)
def test_labels_as_entries_write_them(text):
    assert read_labels(text.encode()) == {"a": 2, "b": 11}


@pytest.mark.parametrize("label", [",1.000", ",1,000", ";1,000", ";1.000;0.9", ',"1.000"', ",21,843", ";1,5"])
def test_a_label_with_two_readings_is_not_guessed(label):
    assert read_labels(f"a{label}\nb,12\nc,5,".encode()) == {"b": 11, "c": 4}


@pytest.mark.parametrize("text", ["a,1.000\nb,120.000", "a,1,250\nb,120,7", "a,1,0.9\nb,120,1.000\nc,1,000,0.9"])
def test_other_lines_can_settle_the_reading(text):
    assert read_labels(text.encode()) == {"a": 0, "b": 119}


def test_a_line_with_two_readings_is_named(arena):
    arena.add("a", "attack", arena.COPY)
    arena.add("d", "defense", arena.FIRST_CLASS.replace("$f,1", "$f,1.000"))
    standings = arena.play()
    assert standings.scores["defense"] == {"d": 0} and ".png,1.000' needs one plain whole" in faults(standings)["d"]


def test_clipping_is_the_nearest_image_within_the_budget():
    pixels, clean = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    for eps in (0, 1, 16, 255):
        expected = np.clip(pixels, clean.astype(int) - eps, clean.astype(int) + eps)
        assert (albums.clipped(pixels, clean, eps) == expected).all()


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 1), (200, 150, 3)])
def test_albums_hold_ordinary_png_files(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    albums.write_album(tmp_path / "a.zip", [("a.png", pixels)])
    with ZipFile(tmp_path / "a.zip") as album:
        Image.open(album.open("a.png")).verify()
        assert (np.atleast_3d(Image.open(album.open("a.png"))) == pixels).all()
    assert (dict(albums.read_album(tmp_path / "a.zip"))["a.png"] == pixels).all()


def test_examples_in_any_mode_read_the_same(tmp_path):
    clean = np.full((4, 4, 3), 100, np.uint8)
    grey = Image.new("L", (4, 4), 100)
    forms = [grey, grey.convert("RGBA"), grey.convert("P"), Image.new("I;16", (4, 4), 100 * 257)]
    for number, image in enumerate(forms):
        image.save(tmp_path / f"{number}.png")
    grey.save(tmp_path / "4.jpg")
    assert all((albums.read_example(tmp_path, f"{number}.png", clean) == clean).all() for number in range(5))


def test_arrays_in_any_layout_are_the_same_data(arena):
    arena.add("a", "attack", arena.COPY)
    arena.add("d", "defense", arena.FIRST_CLASS)
    arena.play()
    assert arena.play(data=(arena.x[:, None] / 255, np.eye(3)[arena.y])).played == 0
    with ZipFile(next(arena.out.glob("examples/*.zip"))) as album:
        assert len(album.namelist()) == 6
    for data, cause in [((arena.x,), "no labels"), ((arena.x.reshape(6, -1), arena.y), "grey or colour")]:
        with pytest.raises(InputError, match=cause):
            arena.play(data=data)
