import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import toy
from scipy.stats import binom

import feint
from feint.core import progress_display
from feint.core.binomial import compute_lower_bound, compute_upper_bound
from feint.core.progress import progress_bar, report_completed_accuracy, report_deadline, report_shard_accuracy
from feint.core.result import AUDIT, Check
from feint.report import render


def test_time_left_excludes_loading_and_resumed_work(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress_display, "time", clock)
    with progress_bar() as progress:
        clock.now = 50
        progress("Starting", 0.5)
        clock.now = 60
        progress("PGD", 0.6)
        report_completed_accuracy(40, 80)
        report_shard_accuracy(20, 20)
    assert capsys.readouterr().err.splitlines() == [
        "50% in 50 s: Starting",
        "60% in 60 s, about 40 s left, robust accuracy so far 60.0% of 100: PGD",
    ]
    with progress_bar():
        report_deadline(65)
    assert "at most 5 s left" in capsys.readouterr().err


def test_a_log_gets_lines_while_the_work_reports_nothing(monkeypatch):
    logged = threading.Semaphore(0)
    monkeypatch.setattr(progress_display, "_LOG_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(progress_display.ProgressState, "log_line", lambda state: logged.release())
    with progress_bar():
        assert all(logged.acquire(timeout=60) for _ in range(3))


def test_the_first_line_precedes_the_import_of_torch():
    program = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0].startswith('torch') and os._exit(7))\n"
        "from feint.cli import main\n"
        "main(['evaluate', 'model.py:net', 'data.npz', '--eps', '0.1'])"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 7 and "Importing PyTorch" in process.stderr


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 40), (1, 40), (7, 8)])
def test_binomial_bounds_have_the_stated_tail_probability(success_count, trial_count):
    upper = compute_upper_bound(success_count, trial_count)
    assert binom.cdf(success_count, trial_count, upper) == pytest.approx(0.05)
    lower = compute_lower_bound(success_count + 1, trial_count)
    assert binom.sf(success_count, trial_count, lower) == pytest.approx(0.05)


def test_the_audit_bounds_the_remaining_error():
    result = feint.attack(toy.net(), toy.samples(), feint.Linf(toy.EPS), feint.attacks.FGSM())
    assert result.to_dict()["audit_bound"] is None
    audited = replace(result, checks=[Check(AUDIT, 40, 0, "")])
    expected = (1 - (0.05 / 3) ** (1 / 40)) * (result.counts["unbroken"] - 40) / 100
    assert expected > 0 and not audited.summary.doubts
    assert audited.to_dict()["audit_bound"] == {"audited": 40, "broken": 0, "max_error": pytest.approx(expected)}
    assert all("0 of 40 random unbroken samples fell" in text for text in (str(audited), render(audited)))
    assert replace(result, checks=[Check(AUDIT, 100, 0, "")]).audit_bound.max_error == 0
