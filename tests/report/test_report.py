import csv
import html
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy

import feint
from feint.attacks import FGSM, CarliniWagner
from feint.core.progress import progress_bar
from feint.core.result import Check
from feint.report import gallery_picture, print_summary, render
from feint.report.chart import charts
from feint.report.classes import by_class
from feint.report.panels import triples

THREAT = feint.Linf(8 / 255)
SCRIPT = "<script>alert(1)"


@pytest.fixture(scope="module")
def result():
    return feint.evaluate(toy.net(), toy.samples(), [feint.Linf(2 / 255), THREAT], effort="quick")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    toy.write_folders(folder, (SCRIPT, "=SUM(A1)"), ["<img src=x>.png", "\x1b[2J.png"])
    found = feint.attack(toy.net(), folder, feint.Linf(0.3), FGSM())
    found.subject = replace(found.subject, name=f"[bold]\x1b[2J{SCRIPT}" + "long" * 30)
    found.notes = [f"[/red]\x1b[2J{SCRIPT}"]
    found.checks = [Check(SCRIPT, 2, 1, SCRIPT)]
    return found


def test_the_page_has_every_part(result):
    page = html.unescape(render(result))
    assert result.summary.verdict in page and result.command in page
    assert f"feint protocol {result.settings.protocol}" in page
    assert all(check.name in page for check in result.checks if check.tried)
    assert page.count("<figure>") == 12 and page.count("<circle") == 3
    assert not re.search(r'(src|href)="(?!data:)|url\(|@import', page)


def test_the_curve_is_where_the_figures_are(result):
    (chart,) = charts([result])
    shares = [0.9, *(point.accuracy for point in result.curve)]
    expected = [(x, 100 - 100 * share) for x, share in zip((0, 25, 100), shares, strict=True)]
    assert np.allclose(chart.series[0].line, expected)
    assert sorted(chart.ticks) == [(0, "0"), (25, "2/255"), (100, "8/255")]


def test_smallest_distances_make_a_curve_too():
    found = feint.attack(toy.net(), toy.samples(20), feint.L2(), CarliniWagner(steps=30, rounds=3))
    heights = [y for _, y in charts([found])[0].series[0].line]
    assert heights == sorted(heights) and (heights[0], heights[-1]) == pytest.approx((10, 100))
    assert "Median distance" in render(found)


def test_figures_by_class(result):
    x, y = toy.samples()
    robust = toy.robust(x, y, THREAT.eps)
    shown, present = by_class(result)
    assert present == 2
    assert [(c.samples, c.robust) for c in shown] == [((y == k).sum(), robust[y == k].mean()) for k in (0, 1)]


def test_of_many_classes_those_that_lose_most_are_shown():
    found = feint.attack(toy.net(classes=21000), toy.samples(200)[0], feint.Linf(1 / 255), FGSM())
    shown, present = by_class(found)
    losses = [round(row.samples * (row.clean - row.robust)) for row in shown]
    assert present > 100 and len(shown) == 20 and losses == sorted(losses, reverse=True) and losses[0] > 0
    assert len(render(found)) < 50_000


def test_the_gallery_shows_the_input_the_change_and_the_result():
    x, y = toy.samples()
    found = feint.attack(toy.net(), (x, y), THREAT, FGSM())
    triple, row = triples(found)[0], found.gallery[0].row
    before, change, after = (np.asarray(image).astype(int) for image in triple.images)
    assert np.array_equal(before, (x[row, 0] * 255).round())
    assert np.array_equal(after - before, np.where(change == 255, 8, -8))
    assert triple.captions == (str(y[row].item()), "x 16", str(1 - y[row].item()))
    assert [exhibit.label for exhibit in found.gallery].count(0) == 6
    picture = gallery_picture({"a": found, "b": found})
    assert picture.height > 1.9 * gallery_picture(found).height
    assert picture.getpixel((100, 64)) == (before[0, 0],) * 3


@pytest.mark.parametrize("shape", [(1,), (5,), (300,), (2, 100), (16, 16), (4, 9, 9), (2, 3, 9, 9), (3, 300, 240)])
def test_any_data_has_a_gallery(shape):
    def model(x):
        return (x.flatten(1).mean(1, keepdim=True) - 0.5) * torch.tensor([1, -1])

    found = feint.attack(model, torch.rand(3, *shape), feint.Linf(0.6), FGSM())
    before, _, after = triples(found)[0].images
    assert before.tobytes() != after.tobytes() and max(before.size) <= 224
    assert render(found).count("<img") == 9


def test_names_stay_text_in_html_and_csv(hostile):
    for page in (render(hostile), render({SCRIPT: hostile, "b": hostile}), hostile._repr_html_()):
        assert "<script" not in page and "<img src=x" not in page and "\x1b" not in page
        assert "&lt;script&gt;" in page
    table = list(csv.DictReader(io.StringIO(hostile.to_csv())))
    assert {row["class"] for row in table} == {SCRIPT, "'=SUM(A1)"}
    assert not any(row["name"].startswith("=") or "\x1b" in row["name"] for row in table)


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_names_stay_text_in_the_terminal(terminal, hostile, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    with progress_bar("[/b]") as progress:
        progress("[/i]\x1b[2J", 1)
    print_summary(hostile)
    out, err = capsys.readouterr()
    assert "[bold]\\x1b[2J" in out and "[/red]" in out and "[/b]" in err and "100%" in err
    assert "\x1b[2J" not in out + err


_MEASURE = """<body><script>
const found = [];
for (const width of [360, 1200]) {
  const frame = document.createElement("iframe");
  frame.style.width = width + "px";
  frame.srcdoc = PAGE;
  frame.onload = () => {
    const page = frame.contentDocument, cards = page.querySelectorAll(".card");
    found.push({
      width,
      overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
      drawn: [...page.images].filter(image => image.naturalWidth > 0).length,
      beside: cards[0].offsetTop == cards[1].offsetTop,
      scripts: page.scripts.length,
    });
    document.title = JSON.stringify(found.sort((a, b) => a.width - b.width));
  };
  document.body.append(frame);
}
</script>"""


def test_the_page_fits_a_phone_and_a_desktop_in_chromium(result, hostile, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not on the PATH")
    page = json.dumps(render({"plain": result, hostile.subject.name: hostile})).replace("<", "\\u003c")
    (tmp_path / "measure.html").write_text(_MEASURE.replace("PAGE", page))
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [browser, *flags, "--dump-dom", (tmp_path / "measure.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert json.loads(re.search("<title>(.*?)</title>", dom)[1]) == [
        {"width": 360, "overflow": False, "drawn": 36, "beside": False, "scripts": 0},
        {"width": 1200, "overflow": False, "drawn": 36, "beside": True, "scripts": 0},
    ]


def test_with_no_budget_each_class_has_its_median_distance():
    found = feint.attack(toy.net(), toy.samples(20), feint.L2(), CarliniWagner(steps=30, rounds=3))
    medians = [np.median(found.rows.distance[found.rows.label == label]) for label in (0, 1)]
    assert [row.distance for row in by_class(found)[0]] == medians
    assert all(f"<td>{median:.4g}</td>" in render(found) for median in medians)


def test_a_union_shows_its_members():
    x, y = toy.samples(20)
    found = feint.evaluate(toy.net(), (x, y), feint.Union(feint.Linf(1e-4), feint.L2(0.5)), effort="quick")
    row = found.gallery[0].row
    assert triples(found)[0].distance == f"L2 {(found.adversarial[row] - x[row]).norm():.4g}"
    assert found.to_dict()["members"] == [{"norm": "Linf", "eps": 1e-4}, {"norm": "L2", "eps": 0.5}]
    assert ",robust," in found.to_csv()
