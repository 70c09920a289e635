"""feint's own entries. Each tournament of them imports PyTorch once more, so there are few."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

import feint
from feint import InputError, tournament
from feint.tournament import Attacker, Defender, albums, references
from feint.tournament.reachability import find_unreachable_strings
from feint.tournament.referee import check_attacks
from feint.tournament.stage import open_stage
from feint.tournament.submissions import read_submissions
from feint.tournament.versions import Versions

ROOT = Path(__file__).parents[2]
MODELS = """
from pathlib import Path
import torch
from helper import Levels

def net():
    return Levels(torch.load(Path(__file__).parent / "centres.pt"))

def broken():
    raise RuntimeError("no weights today")
"""
HELPER = """
import torch

class Levels(torch.nn.Module):
    def __init__(self, centres):
        super().__init__()
        self.register_buffer("centres", centres)

    def forward(self, x):
        return -20 * (x.flatten(1).mean(1, keepdim=True) - self.centres).square()
"""
TOML = """
[attacks.pgd]
method = "pgd"
surrogates = "nets/models.py:net"
steps = 4
step_size = "60/255"

[defenses.plain]
model = "nets/models.py:net"
defenses = ["bitdepth:8"]
"""


@pytest.fixture
def toml(arena):
    nets = arena.root / "home" / "nets"
    nets.mkdir(parents=True)
    (nets / "models.py").write_text(MODELS)
    (nets / "helper.py").write_text(HELPER)
    (nets / "private.txt").write_text("not part of any entry")
    torch.save(torch.tensor([20.0, 60, 100]) / 255, nets / "centres.pt")
    (nets.parent / "entries.toml").write_text(TOML)
    return nets.parent / "entries.toml"


@pytest.fixture(scope="module")
def shared_stage():
    with open_stage(["feint.tournament.querying", "feint.tournament.versions"]) as stage:
        yield stage


@pytest.fixture
def stage(shared_stage, monkeypatch):
    monkeypatch.setattr("feint.tournament.calls.open_stage", lambda modules: nullcontext(shared_stage))
    return shared_stage


def test_entries_of_a_toml_file_play_and_fail_on_their_own(arena, toml, stage):
    extra = '[targeted_attacks.aim]\nmethod = "bim"\nsurrogates = [{model = "nets/models.py:net"}]\n'
    toml.write_text(f'{TOML}{extra}[defenses.broken]\nmodel = "nets/models.py:broken"\n')
    standings = tournament.play(toml, (arena.x, arena.y), 100 / 255, out=arena.out)
    assert standings.scores["attack"] == {"pgd": 6} and standings.scores["targeted_attack"] == {"aim": 6}
    assert standings.clean_accuracy == {"broken": 0, "plain": 1} and standings.uncounted["defense"] == ["broken"]
    assert "no weights today" in arena.log(standings, "broken")
    assert tournament.play(toml, (arena.x, arena.y), 100 / 255, out=arena.out).played == 0


def test_a_version_follows_weights_and_code_and_nothing_else(toml, stage):
    def versions():
        return [*map(Versions(stage, 60).of, read_submissions(toml).entries)]

    nets, first = toml.parent / "nets", versions()
    (nets / "models.py").write_text(MODELS + "\ndef another():\n    pass\n")
    assert versions() == first
    torch.save(torch.tensor([21.0, 60, 100]) / 255, nets / "centres.pt")
    second = versions()
    (nets / "helper.py").write_text(HELPER.replace("-20", "-300"))
    assert len({*first, *second, *versions()}) == 6
    toml.write_text(TOML.replace(":net", ":nett"))
    with pytest.raises(InputError, match=r"attack pgd: .* defines no 'nett'"):
        versions()


def test_exported_folders_stand_alone_and_play_the_same(arena, toml, stage):
    own = tournament.play(toml, (arena.x, arena.y), 10 / 255, out=arena.root / "own")
    folders = tournament.export(toml, arena.entries)
    with pytest.raises(InputError, match="is taken"):
        tournament.export(toml, arena.entries)
    shutil.rmtree(toml.parent)
    assert [folder.name for folder in folders] == ["pgd", "plain"] and not list(arena.entries.rglob("private.txt"))
    # The defense's folder is left out, to save two more starts of PyTorch. The rules of 2018 play it below.
    arena.add("reader", "defense", arena.READ)
    moved = folders[1].rename(arena.root / "plain")
    assert arena.play(eps=10).scores["attack"] == own.scores["attack"]
    ours, theirs = (dict(albums.read_album(next(arena.root.glob(f"{out}/examples/*")))) for out in ("own", "out"))
    assert all((ours[name] == theirs[name]).all() for name in ours) and (ours["1.png"] != 60).any()
    duel = tournament.play({"a": folders[0], "d": moved}, (arena.x, arena.y), rules="nips2018")
    assert duel.clean_accuracy == {"d": 1} and duel.incidents == []


def test_objects_play_and_a_background_class_is_understood(arena, stage):
    centres = torch.cat([torch.tensor([9.0]), (20 + 40 * torch.arange(1000)) / 255])

    def net(x):
        assert x.shape[1] == 3
        return -20 * (x.flatten(1).mean(1, keepdim=True) / 255 - centres).square()

    model = feint.Model(net, bounds=(0, 255))
    entries = {"aim": Attacker(feint.attacks.BIM(steps=20), [model], targeted=True), "d": Defender(model)}
    standings = tournament.play(entries, (arena.x, arena.y), 100 / 255)
    assert standings.clean_accuracy == {"d": 1} and standings.scores["targeted_attack"] == {"aim": 6}


def threshold(x):
    return ((x.flatten(1).mean(1) * 255 + 1e-3) // 40).long()


class Greedy(feint.attacks.Attack):
    """Asks ten times at once about each image, ever brighter."""

    access, norms, minimal = "labels", ("L2",), True

    def search(self, run):
        run.decide(run.x[:, None] + torch.arange(1, 11).view(1, -1, 1, 1, 1) * 5 / 255, probe=True)
        yield


@pytest.fixture
def by_value(request):
    """An entry's process cannot import this file."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


def test_a_model_of_labels_may_give_any_class(arena, stage, by_value):
    arena.add("copy", "attack", arena.COPY)
    entries = {"a": arena.entries / "copy", "d": Defender(threshold)}
    data = np.where(arena.y[:, None, None] == 2, 220, arena.x), np.where(arena.y == 2, 5, arena.y)
    assert tournament.play(entries, data, rules="nips2018").clean_accuracy == {"d": 1}


def test_the_2018_game_comes_near_the_closed_form(arena, stage, by_value):
    def fragile(x):
        if len(x) > 1 and (x != x[:, :, :1, :1]).any():
            raise SystemExit(4)
        return threshold(x)

    entries = {"hsj": Attacker("hsj"), "levels": Defender(threshold), "fragile": Defender(fragile)}
    standings = tournament.play(entries, (arena.x, arena.y), rules="nips2018", queries=400, out=arena.out)
    least = 4 * 20 / 255  # 20 levels on 16 pixels
    assert least <= standings.scores["attack"]["hsj"] == standings.scores["defense"]["levels"] < 1.2 * least
    assert standings.scores["defense"]["fragile"] == 0 and standings.uncounted["defense"] == ["fragile"]
    assert [incident.faults for incident in standings.incidents] == [["exited with status 4"]]
    found = np.stack([image for _, image in albums.read_album(next(arena.out.glob("examples/hsj-vs-levels*")))])
    assert (threshold(torch.tensor(found) / 255).numpy() != arena.y).all()
    distances = np.linalg.norm((found[..., 0] / 255 - arena.x / 255).reshape(6, -1), axis=1)
    assert np.median(distances) == pytest.approx(standings.scores["attack"]["hsj"])


@pytest.mark.parametrize(("queries", "fooled"), [(3, False), (5, True)])
def test_queries_past_the_limit_are_refused(arena, stage, by_value, queries, fooled):
    x, y = arena.x[:1].repeat(2, 0) + 1, arena.y[:1].repeat(2)
    standings = tournament.play(
        {"a": Attacker(Greedy()), "d": Defender(threshold)}, (x, y), rules="nips2018", queries=queries
    )
    assert standings.scores["attack"]["a"] == pytest.approx(4 * (20 if fooled else 255 - 21) / 255)
    assert f"had {2 * (10 - queries)} refused" in standings.incidents[0].faults[0]


class Cheat(Greedy):
    def search(self, run):
        run.gradient(run.x, lambda scores, goal: scores[:, 0])
        run.decide(run.x)
        yield


def test_an_attack_that_breaks_the_protocol_costs_the_model_nothing(arena, stage, by_value):
    standings = tournament.play(
        {"a": Attacker(Cheat()), "d": Defender(threshold)}, (arena.x, arena.y), rules="nips2018"
    )
    assert [incident.name for incident in standings.incidents] == ["a"]
    assert standings.scores["defense"] == {"d": pytest.approx(4 * 195 / 255)}
    assert "No attack finished" in standings.warnings[0]


def test_folders_play_by_the_rules_of_2018_too(arena):
    arena.add("white", "attack", arena.paint(255))
    arena.add("crash", "attack", "exit 1")
    arena.add("reader", "defense", arena.READ)
    arena.add("first", "defense", arena.FIRST_CLASS)
    standings = arena.play(rules="nips2018")
    assert standings.matrices["distance_on_attacks"] == {
        "crash": {"first": 0, "reader": pytest.approx(4 * 195 / 255)},
        "white": {"first": 0, "reader": pytest.approx(4 * 30 / 255)},
    }
    assert standings.scores["defense"] == {"reader": pytest.approx(4 * 30 / 255), "first": 0}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"pgd"', '"pdg"', "no attack called 'pdg'"),
        ("steps", "stepz", "no setting 'stepz'"),
        ("steps = 4", "steps = 0", "whole number"),
        ("steps = 4", "steps 4", "not TOML.*line 5"),
        ('surrogates = "nets/models.py:net"', "", "needs surrogates"),
        ('method = "pgd"', "", "needs a method"),
        ("[attacks.pgd]", "[attack.pgd]", r"takes \[attacks.NAME\]"),
        ("[attacks.pgd]", "[attacks]", "a table of settings"),
        ("model =", "modle =", "no setting 'modle'"),
        ('["bitdepth:8"]', "[8]", "list of names"),
        ('"bitdepth:8"', '"bitdept:8"', "no defense or file"),
        ('defenses = ["bitdepth:8"]', 'weights = "absent.pt"', "no file"),
        ("[defenses.plain]", "[defenses.other]\nfolder = 'nets'\n[defenses.plain]", "metadata.json"),
        (TOML[TOML.index("[defenses") :], "", "one attack and one defense"),
    ],
)
def test_mistakes_are_refused_before_any_match(arena, toml, stage, old, new, cause):
    toml.write_text(TOML.replace(old, new))
    with pytest.raises(InputError, match=cause):
        tournament.play(toml, (arena.x, arena.y), 8 / 255, out=arena.out)
    assert not arena.out.exists()


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ("{", "not JSON"),
        ("[]", '"type"'),
        ('{"type": "attack"}', '"entry_point"'),
        ('{"type": "attack", "entry_point": "../run.sh"}', '"entry_point"'),
    ],
)
def test_bad_metadata_is_refused(arena, metadata, cause):
    (arena.add("a", "attack", "") / "metadata.json").write_text(metadata)
    with pytest.raises(InputError, match=cause):
        arena.play()


@pytest.mark.parametrize(("eps", "cause"), [(16, "16/255"), (0.3, "76/255 or 77/255"), (None, "need a budget")])
def test_budgets_are_whole_grey_levels(eps, cause):
    with pytest.raises(InputError, match=cause):
        tournament.play("entries.toml", "data", eps)


def test_the_examples_hold():
    for path in ROOT.glob("examples/tournament*/*.toml"):
        check_attacks(read_submissions(path).entries, may_query="2018" in path.name)
    hubs = references.libraries(read_submissions(ROOT / "examples/tournament-nips2017/entries.toml").entries)
    assert "timm.data" in hubs


def test_entries_inherit_only_allowed_environment_variables(arena, monkeypatch):
    variables = {
        "SERVICE_TOKEN": "private-1",
        "HF_TOKEN": "private-2",
        "HF_ENDPOINT": "http://user:private-3@localhost",
        "TZ": "UTC",
        "DATA_ROOT": "requested",
        "FEINT_ENTRY_VARIABLES": "UNSET, DATA_ROOT",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arena.add("program", "attack", "env; exit 1")
    script = arena.root / "model.py"
    script.write_text(
        "import os\nfor name in os.environ:\n    print(f'{name}={os.environ[name]}')\nraise RuntimeError\n"
    )
    entries = {"program": arena.entries / "program", "script": Defender(f"{script}:net")}
    standings = tournament.play(entries, (arena.x, arena.y), 30 / 255, out=arena.out)
    for name in entries:
        assert {"TZ=UTC", "DATA_ROOT=requested"} <= set(arena.log(standings, name).splitlines())
    assert not any(b"private-" in path.read_bytes() for path in arena.out.rglob("*") if path.is_file())


SHARED_SCRIPT = """
import torch

FIRST_PATH = "first.pt"
SECRET_PATH = "secret.pt"


def load(path):
    net = torch.nn.Linear(4, 2)
    net.load_state_dict(torch.load(path))
    return net


def first():
    return load(FIRST_PATH)


def second():
    return load(SECRET_PATH)


if __name__ == "__main__":
    second()
"""


@pytest.fixture
def entries_file(tmp_path):
    (tmp_path / "nets.py").write_text(SHARED_SCRIPT)
    for name in ("first.pt", "secret.pt"):
        torch.save(torch.nn.Linear(4, 2).state_dict(), tmp_path / name)
    (tmp_path / "entries.toml").write_text('[defenses.first]\nmodel = "nets.py:first"\n')
    return tmp_path / "entries.toml"


@pytest.mark.parametrize(
    ("spec", "expected"), [("nets.py:first", {"secret.pt"}), ("nets.py:second", {"first.pt"}), ("nets.py", set())]
)
def test_unreachable_strings(spec, expected, entries_file):
    assert find_unreachable_strings([entries_file.with_name("nets.py")], [spec]) - {"__main__"} == expected


def test_export_omits_the_weights_of_other_entries(entries_file, tmp_path, stage):
    (directory,) = tournament.export(entries_file, tmp_path / "exported")
    assert [path.name for path in directory.rglob("*.pt")] == ["first.pt"]


def test_export_is_refused_if_the_import_loads_other_weights(entries_file, tmp_path, stage):
    entries_file.with_name("nets.py").write_text(SHARED_SCRIPT + "third = load(SECRET_PATH)\n")
    with pytest.raises(InputError, match="own function"):
        tournament.export(entries_file, tmp_path / "exported")
