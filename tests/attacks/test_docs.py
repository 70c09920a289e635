"""The manual's attack works, and its tables say what the code does."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

import feint
from feint import demo
from feint.attacks import METHODS
from feint.core.kinds import OTHERS

DOCS = Path(__file__).parents[2] / "docs"
OVERVIEW = (DOCS / "attacks.md").read_text(encoding="utf-8")
FAMILIES = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "attacks").glob("*.md"))


def test_the_overviews_new_attack_works():
    x, y = (part[:16] for part in demo.digits())
    names = {"__name__": __name__, "model": demo.plain_model(), "x": x, "y": y}
    _, example = re.findall(r"```python\n(.*?)```", OVERVIEW, re.DOTALL)
    assert set(re.findall(r"^(?:from|import) (\S+)", example, re.MULTILINE)) == {
        "dataclasses",
        "feint",
        "feint.attacks",
    }
    assert len([line for line in example.splitlines() if line]) <= 20
    exec(example, names)
    assert names["result"].robust_accuracy < 0.2 < names["result"].clean_accuracy
    aimed = feint.attack(names["model"], (x, y), feint.L2(6), names["Momentum"](), target=3)
    assert (names["model"](aimed.adversarial).argmax(1) == 3).all()


@pytest.mark.parametrize("method", METHODS.values(), ids=list(METHODS))
def test_each_attack_has_a_true_row(method):
    assert f"`{method.__name__}`" in OVERVIEW
    if (kind := method.__module__.split(".")[2]) in OTHERS:
        page = " ".join((DOCS / f"{kind}.md").read_text(encoding="utf-8").split())
        assert f"`{method.__name__}`" in page and method.paper in page
        return
    if (family := method.__module__.split(".")[2]) in OTHERS:  # each kind's page has columns of its own
        page = (DOCS / f"{family}.md").read_text(encoding="utf-8")
        assert f"`{method.__name__}" in page and method.paper.split()[0].strip(",") in page
        return
    (row,) = re.findall(rf"^\| `{method.__name__}` \| (.*) \| (.*) \| `(.*)` \| (.*) \|$", FAMILIES, re.MULTILINE)
    norms, access, defaults, paper = row
    assert (norms, access) == (", ".join(method.norms), method.access) and paper.startswith(method.paper)
    assert eval(f"dict({defaults})") == {field.name: field.default for field in fields(method)}
