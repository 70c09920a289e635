import math
from dataclasses import replace

import pytest
import toy

import feint
from feint.core.kinds import Measure
from feint.report.chart import charts


@pytest.fixture(scope="module")
def result():
    return feint.attack(toy.net(), toy.samples(4), feint.Linf(0.1), feint.attacks.FGSM())


def test_a_kinds_threat_names_the_axis_and_its_unit(result):
    (chart,) = charts([replace(result, threats=[feint.Words(0.2)])])
    assert (chart.quantity, chart.axis) == ("Accuracy", feint.Words.axis) and chart.ticks == [(100, "20%"), (0, "none")]


@pytest.mark.parametrize(("clean", "heights"), [(0.5, [200 / 3, 20]), (math.nan, [20])])
def test_a_kind_that_does_not_classify_gets_its_own_chart(result, clean, heights):
    heard = replace(result, threats=[feint.Loudness(-25)], subject=replace(result.subject, kind="speech"))
    heard.measures = {"Word error rate": Measure(clean, [1.2], "{:.0%}".format)}
    _, chart = charts([result, heard])
    assert chart.quantity == "Word error rate" and chart.ticks[0] == (100, "-25 dB") and not chart.intervals
    assert chart.levels[-1] == (0, "150%") and [mark.y for mark in chart.series[0].marks] == pytest.approx(heights)
