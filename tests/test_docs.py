"""The manual's examples run, its links lead somewhere, and its reference is current.

A page's Python blocks, the added lines of its diffs and its `feint` commands run in order, in one namespace and in a
folder of small files from `manual`. An example with a comment such as `# needs a hub` is only parsed.
"""

import ast
import inspect
import re
import runpy
import shlex
import shutil
from annotationlib import Format
from functools import reduce
from importlib import import_module, util
from pathlib import Path
from string import Template

import manual
import pytest
import typer

import feint
from feint.cli import main
from feint.cli.app import app
from feint.core.seeding import seeded

ROOT = manual.ROOT
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
NEEDS = re.compile(r"# needs (a hub|GPUs|a cluster|Lightning|MATERIAL)\b")
REMOTE = re.compile(r"\b(?:timm|torchvision|hf):([\w./-]+)|--ray\b|\bray=")

LESS = {
    "^train |^fit |--epochs": "--epochs 1",
    "^study ": "--limit 2",
    "^study target|--rules nips2018": "--queries 30",
    "^study clever": "--set batches=5",
}
"""What is added to the commands that small files do not make quick, once they have been parsed as they stand."""

OUTCOMES = {
    "README": "0.5 < result.robust_accuracy < result.clean_accuracy",
    "certified-training": "loss.isfinite() and net[5].weight.count_nonzero() > 4 * 48",
    "certify": "0 < result.certified_accuracy <= result.robust_accuracy and (rows.proved < rows.distance).all()",
    "defenses": "result.robust_accuracy < 0.1 < 0.8 < result.clean_accuracy and guarded(data[0][:2]).shape == (2, 11)",
    "evaluate": "0.5 < result.robust_accuracy < result.clean_accuracy",
    "fitted": "result.robust_accuracy < result.clean_accuracy - 0.2",
    "fitted-defenses": "result.robust_accuracy <= 0.1 and detector.calibration.detection_rate > 0.9"
    " and projected(demo.digits()[0][:2]).shape == (2, 10)",
    "migrating": "adversarial.shape == x.shape and len(success) == len(x) and robust < clean",
    "smoothing": "result.certified_accuracy > 0.5",
    "studies": "findings.table['Random signs']['Times the budget'] > 2",
    "training": "trained.result.robust_accuracy > 0.3 and loss.isfinite()",
    "training-methods": "loss.isfinite() and isinstance(kept[1][1], training.Bottleneck)",
    "transfer": "result.robust_accuracy < result.clean_accuracy",
}
"""What holds once a page has run, where that is too little for a `check` in `manual`."""


def examples(page):
    """Each example's language and text."""
    variables = {}
    for language, block in FENCE.findall(page.read_text(encoding="utf-8")):
        if language in ("python", "py"):
            yield "python", inspect.cleandoc("\n" + block)
        elif language == "diff":
            yield "python", "\n".join(line[1:] for line in block.splitlines() if not line.startswith("-"))
        else:
            variables |= dict(re.findall(r"^([A-Z]+)=(\S+)$", block, re.MULTILINE))
            prompt = r"\$ " if language == "console" else ""
            for line in re.findall(rf"^ *{prompt}(?:torchrun .* -m )?feint (.*)", block.replace("\\\n", ""), re.M):
                yield "sh", Template(line).substitute(variables)


def parse_command(words):
    command = typer.main.get_command(app).commands[words[0]]
    command.make_context(words[0], words[1:])


def parse_calls(code):
    """Bind each call of `feint.NAME` to its signature."""
    for call in (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)):
        if re.fullmatch(r"feint(\.\w+)+", name := ast.unparse(call.func)):
            function = reduce(getattr, name.split(".")[1:], feint)
            signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
            signature.bind(*call.args, **{word.arg: word for word in call.keywords})


def run(language, text, names):
    if language == "python":
        parse_calls(text)
    else:
        parse_command(words := shlex.split(text, comments=True))
    if NEEDS.search(text) or text.split()[0] == "demo":  # which is long, and runs from the wheel
        return
    whole = text + "".join(Path(file).read_text(encoding="utf-8") for file in re.findall(r"[\w./-]+\.toml", text))
    remote = [match[0] for match in REMOTE.finditer(whole) if not (match[1] and Path(match[1]).exists())]
    assert not remote, f"This example would use the network, so it must say what it needs: {text}"
    if language == "python":
        exec(text, names)
    else:
        less = " ".join(added for pattern, added in LESS.items() if re.search(pattern, " ".join(words)))
        status = main([*words, *less.split()])
        assert status == 0 or (status == 1 and "--fail-" in text), f"feint {text}"


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    with seeded(seed=0):
        manual.write_common(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.stem)
def test_the_examples_run(page, common, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(common, tmp_path / "page"))
    module, names = f"manual.{page.stem.replace('-', '_')}", {"__name__": "__main__"}
    own = vars(import_module(module)) if util.find_spec(module) else {}
    with seeded(seed=0):
        if "prepare" in own:
            own["prepare"]()
        for language, text in examples(page):
            run(language, text, names)
    if "check" in own:
        own["check"](names)
    if page.stem in OUTCOMES:
        assert eval(OUTCOMES[page.stem], names), OUTCOMES[page.stem]


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("sh", "evaluate timm:net photos --budget 1  # needs a hub", typer.TyperException),
        ("sh", "evaluate absent.py:net absent.npz --eps 0.1", AssertionError),
        ("python", "feint.evaluate(model, data, budget=1)  # needs a hub", TypeError),
        ("python", "name = 'hf:someone/model'", AssertionError),
    ],
)
def test_a_wrong_example_fails(language, text, error):
    with pytest.raises(error):
        run(language, text, {})


def test_most_examples_are_run():
    marked = [bool(NEEDS.search(text)) for page in PAGES for _, text in examples(page)]
    assert len(marked) > 100 and sum(marked) < len(marked) / 4
    assert set(OUTCOMES) <= {page.stem for page in PAGES}


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.append(next(name for name in (anchor, *(f"{anchor}-{n}" for n in range(1, 99))) if name not in found))
    return found


def links(page):
    """Each link within the repository, as its file and its anchor."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken, "\n".join(broken)


def test_every_page_and_picture_is_linked():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert {*PAGES[1:], *(ROOT / "docs/pictures").iterdir()} - linked == set()


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/api.py"))
    current = script["reference"]() == (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert current, "docs/api.md is out of date. Run make api."
