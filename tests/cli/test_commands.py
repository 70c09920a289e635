import errno
import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import toy

import feint
from feint.evaluation.evaluator import EFFORTS

JOB = "model.py:net data.npz"
FGSM = f"attack {JOB} --method fgsm --eps 4/255"


def test_json_is_one_object_even_if_the_model_prints(run):
    Path("loud.py").write_text(
        "import os, toy\nprint('hello')\nos.write(1, b'from C')\ninner = toy.net()\n"
        "def net(x):\n    print('called')\n    return inner(x)\n"
    )
    status, out, err = run("evaluate loud.py:net data.npz --eps 8/255,2/255 --effort quick --json")
    figures = json.loads(out)
    expected = [toy.robust(*toy.samples(), k / 255).mean() for k in (2, 8)]
    assert [point["accuracy"] for point in figures["curve"]] == expected
    assert (status, figures["samples"], figures["clean_accuracy"]) == (0, 100, 0.9)
    assert (figures["robust_accuracy"], figures["certified_accuracy"]) == (expected[1], expected[1])
    assert all(text in err for text in ("hello", "from C", "called", "100%"))


def test_exit_1_below_the_threshold_or_with_errors(run):
    share = toy.robust(*toy.samples(), toy.EPS).mean()
    assert run(f"{FGSM} --fail-under {share}")[0] == 0
    status, out, err = run(f"{FGSM} --fail-under {share + 0.001}")
    assert status == 1 and f"{share:.1%}" in out and "is below" in err
    x, y = toy.samples()
    x[5, 0, 0, 0] = 1
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    Path("faulty.py").write_text("import toy\nnet = toy.Faulty()\n")
    status, out, _ = run(FGSM.replace("model.py", "faulty.py"))
    assert status == 1 and "NaN" in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"evaluate {JOB} --fail-under 0.4", "--eps"),
        (f"evaluate {JOB} --norm linf,l2 --eps 0.1", "one budget for each norm"),
        (f"evaluate {JOB} --eps 8", "8/255"),
        (f"evaluate {JOB} --eps -1", "8/255"),
        (f"evaluate {JOB} --eps nan", "8/255"),
        (f"evaluate {JOB} --eps 1/0", "8/255"),
        (f"evaluate {JOB} --eps ''", "8/255"),
        (f"evaluate {JOB} --eps 0.1 --norm l7", "linf"),
        (f"evaluate {JOB} --eps 0.1 --effort most", ", ".join(map(repr, EFFORTS))),
        (f"evaluate {JOB} --eps 0.1 --limit 0", "--limit"),
        (f"evaluate {JOB} --eps 0.1 --fail-under 40", "0.4"),
        (f"evaluate {JOB} --eps 0.1 --fail-under nan", "0.4"),
        (f"evaluate {JOB} --eps 0.1 --bounds 1,0", "--bounds"),
        (f"evaluate {JOB} --eps 0.1 --mean a", "--mean"),
        (f"evaluate {JOB} --eps 0.1 --device nothing", "nothing"),
        (f"evaluate {JOB} --eps 0.1 --epsilon 1", "--epsilon"),
        ("evaluate absent.py:net data.npz --eps 0.1", "absent.py"),
        ("evaluate model.py:net absent.npz --eps 0.1", "absent.npz"),
        (f"evaluate {JOB} --norm linf,l2 --eps 0.1,0", "above 0"),
        (f"attack {JOB} --method fmn --fail-under 0.4", "--eps"),
        (f"attack {JOB} --method best --eps 0.1", "pgd"),
        (f"attack {JOB} --method pgd", "needs a budget"),
        (f"attack {JOB} --method pgd --eps 0.1,0.2", "one budget"),
        (f"attack {JOB} --method pgd --eps 0.1 --set steps=many", "steps"),
        (f"attack {JOB} --method cw --norm l2 --set confidence=high", "confidence"),
        (f"{FGSM} --steps 5", "FGSM has no setting 'steps'"),
        (f"{FGSM} --loss best", "margin"),
        (f"{FGSM} --set loss", "NAME=VALUE"),
        (f"{FGSM} --target 7", "0 to 1"),
        (f"{FGSM} --out .", "other files"),
        (f"evaluate {JOB} --eps 1e300", "too large"),
        (f"{FGSM} --set 'loss={{[]:1}}'", "margin"),
        pytest.param(f"check {'x' * 300}", "too long", id="an impossible path"),
        (f"attack {JOB} --method reprogram --label outcome", "Leave out --label"),
        ("tournament entries.toml --export out --ray head:6379", "--export plays nothing"),
        ("tournament entries.toml --export out --eps 16/255", "--export plays nothing"),
        (f"evaluate {JOB} --threat patch:100000x100000", "does not fit"),
        (f"evaluate {JOB} --eps 0 --defense defensegan:latent=", "latent"),
        (f"evaluate {JOB} --eps 8/255 --bounds 0,255", "Give 8"),
        (f"evaluate {JOB} --eps 0 --resize 100000", "100000"),
        (f"evaluate {JOB} --eps 0 --crop 0", "--crop"),
        (f"evaluate {JOB} --eps 0 --weights-key ema", "as weights"),
        (f"evaluate {JOB} --eps 0 --leaderboard", "torchvision:CIFAR10"),
        (f"evaluate {JOB} --eps 0.01 --bounds 0,1e300", "overflows"),
        ("check nowhere", "no run in nowhere"),
        ("certainly", "certainly"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(line, cause, run):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert cause in err and len(err.splitlines()) == 1


@pytest.mark.parametrize(
    "line",
    [
        "evaluate model.py:net {} --eps 0.0123456789,4/255 --effort quick --limit 30 --seed 3 --mean -0.01",
        "attack model.py:net {} --method pgd --eps 4/255 --steps 3 --step-size 1/255 --target 1 --std 0.9",
        "attack model.py:net {} --method square --norm L2 --eps 0.2 --queries 20 --set fraction=0.5",
        "attack model.py:net {} --method fgsm --eps 0.1 --limit 9 --target " + ",".join("01" * 50),
    ],
)
def test_the_stored_command_repeats_the_run(line, run):
    Path("data.npz").rename("my $data's.npz")
    status, out, _ = run(line.format(shlex.quote("my $data's.npz")) + " --out run --json")
    assert status == 0
    assert run(json.loads(out)["command"].removeprefix("feint "))[0] == 0
    first, second = feint.load("run"), feint.load("run-again")
    assert first.settings == second.settings and first.threats == second.threats
    assert first.to_csv() == second.to_csv()


def test_check_and_compare(run):
    assert "report.html" in run(f"{FGSM} --out old")[2]
    run(f"{FGSM.replace(':net', ':other')} --out new")
    status, out, _ = run("check old --model model.py:net")
    assert status == 0 and out.startswith("The run holds up.")
    status, out, _ = run("check old --model model.py:other --json")
    assert status == 1 and json.loads(out)["passed"] is False
    status, out, _ = run("compare old new --json")
    assert status == 0 and json.loads(out)["worse"] is True
    assert [run(f"compare {pair} --fail-if-worse")[0] for pair in ("old new", "new old")] == [1, 0]


def test_ctrl_c_ends_with_advice(run):
    Path("stop.py").write_text("raise KeyboardInterrupt\n")
    status, _, err = run(FGSM.replace("model.py", "stop.py"))
    assert status == 130 and "resumes" in err


def test_list_and_version(run):
    assert run("--version") == (0, f"feint {feint.__version__}\n", "")
    status, out, _ = run("list")
    assert status == 0 and all(f"{name}: " in out for name in feint.attacks.METHODS)


def test_the_demo_leaves_a_stored_runs_report_alone(run):
    run(f"{FGSM} --out run")
    before = Path("run/report.html").read_bytes()
    status, _, err = run("demo --out run")
    assert status == 2 and "overwrite" in err and Path("run/report.html").read_bytes() == before


def test_full_disk_exits_with_2(run, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    status, _, err = run(f"fit pca {JOB} --eps 0.1 --out pca")
    assert status == 2 and "No space left" in err.splitlines()[-1] and not list(Path().glob("pca*"))


def test_repeat_command_accepts_a_path_that_starts_with_a_dash(run):
    Path("data.npz").rename("-data.npz")
    result = feint.evaluate("model.py:net", "-data.npz", feint.Linf(0))
    assert run(result.command.removeprefix("feint "))[0] == 0


def test_training_refuses_a_symbolic_link_in_its_output_directory(run):
    Path("trained").mkdir()
    Path("notes.txt").write_text("user data")
    Path("trained/training.json.partial").symlink_to("../notes.txt")
    status, _, err = run(f"train {JOB} --eps 0.01 --epochs 1 --out trained")
    assert status == 2 and "symbolic link" in err and Path("notes.txt").read_text() == "user data"
