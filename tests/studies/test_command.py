"""`feint study`, the files that it writes, and its manual."""

import csv
import json
import shlex
import typing
from dataclasses import fields
from pathlib import Path
from xml.etree import ElementTree

import pytest
import toy

import feint
from feint.cli import main
from feint.cli.study import study as command
from feint.studies.choosing import STUDIES

GRID = "study grid model.py:net data.npz --method bim --steps 1 --step-sizes 1 --set compare=false"
MANUAL = (Path(__file__).parents[2] / "docs" / "studies.md").read_text(encoding="utf-8")


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path)
    return lambda line: (main(shlex.split(line)), *capfd.readouterr())


def test_the_terminal_json_csv_and_page_agree(run):
    expected = [1 - toy.robust(*toy.samples(), k / 255).mean() for k in (2, 8)]
    status, out, _ = run(f"{GRID} --eps 8/255,2/255 --json")
    figures = json.loads(out)
    assert (status, figures["samples"], figures["clean_accuracy"]) == (0, 100, 0.9)
    assert [row["Step 1"] for row in figures["table"]] == pytest.approx(expected)
    assert json.loads(Path("study-grid/study.json").read_text()) == figures
    rows = csv.DictReader(Path("study-grid/table.csv").read_text().splitlines())
    assert [float(row["Step 1"]) for row in rows] == pytest.approx(expected)
    _, out, _ = run(f"{GRID} --eps 8/255,2/255")
    for text in (out, Path("study-grid-2/report.html").read_text(), Path("study-grid-2/plot.svg").read_text()):
        assert all(f"{share:.1%}" in text for share in expected)


def test_a_folder_is_written_again_only_by_the_same_study(run):
    line = f"{GRID} --eps 0.01,0.02 --out run"
    assert run(line)[0] == run(line)[0] == 0
    before = Path("run/table.csv").read_text()
    for other in (f"{line} --limit 5", line.replace("0.02", "0.03"), line.replace("py:net", "py:other")):
        status, _, err = run(other)
        assert status == 2 and "holds another study" in err
    assert run(line.replace("--out run", "--out ."))[0] == 2
    assert Path("run/table.csv").read_text() == before


def test_a_folder_may_be_named_from_home(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    feint.study(feint.studies.Subspace(feint.L2(0.1), directions=1), toy.net(), toy.samples(2), out="~/run")
    assert (tmp_path / "home/run/table.csv").exists() and not Path("~").exists()


def test_names_stay_text(tmp_path):
    names = {"=1+1": toy.net(), "<script>\x1b&": toy.net()}
    study = feint.studies.Subspace(feint.L2(0.1), directions=2)
    findings = feint.study(study, toy.net(), toy.samples(4), others=names, out=tmp_path)
    assert "\n'=1+1," in (tmp_path / "table.csv").read_text() and "\x1b" not in str(findings)
    assert "<script>" not in (tmp_path / "report.html").read_text()
    assert "<script>\\x1b&" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("noise --eps 0.1,0.2", "one budget"),
        ("noise --source 2", "no setting 'source'"),
        ("map --method pgd", "Leave out --method"),
        ("subspace --norm pixels", "L2 or Linf"),
        ("target model.py:net", "both a model and its data"),
        ("nothing", "not one of"),
    ],
)
def test_bad_input_exits_with_2(run, words, message):
    status, out, err = run(f"study {words}")
    assert (status, out) == (2, "") and message in err


def test_with_no_model_it_runs_on_the_digits(run):
    status, out, _ = run("study map --limit 3 --set cells=3 --json")
    plain, robust = json.loads(out)["table"]
    assert status == 0 and robust["Median distance"] > plain["Median distance"]


def test_the_manual_and_the_command_have_every_study_and_setting():
    assert set(typing.get_args(typing.get_args(command.__annotations__["name"])[0])) == set(STUDIES)
    for name, kind in STUDIES.items():
        section = MANUAL.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
        assert all(f"`{field.name}" in section for field in fields(kind) if field.name != "threat"), name
