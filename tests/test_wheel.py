"""The wheel works by itself: outside the checkout, beside only the libraries that it declares."""

import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pytest
import toy
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from feint import InputError
from feint.io.extras import require

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"


def requirements(distribution, extras=()):
    return [
        requirement
        for requirement in map(Requirement, distribution.requires or [])
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def installed_with(distribution):
    """The distributions that pip would bring, as they are installed here."""
    found, waiting = {}, requirements(distribution)
    while waiting:
        wanted = waiting.pop()
        if (key := (canonicalize_name(wanted.name), frozenset(wanted.extras))) not in found:
            found[key] = metadata.distribution(wanted.name)
            waiting += requirements(found[key], wanted.extras)
    return found.values()


def top_names(distribution):
    """`files` would look each file up on the disk, which takes seconds."""
    return {re.split("[/,]", line)[0] for line in distribution.read_text("RECORD").splitlines()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    return path


@pytest.fixture(scope="module")
def declared(wheel):
    (distribution,) = metadata.distributions(path=[wheel])
    return distribution


@pytest.fixture(scope="module")
def command(wheel, declared, tmp_path_factory):
    """The `feint` of a new environment. Its libraries are links to this one's, since PyTorch is gigabytes."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    tops = {name: one for one in installed_with(declared) for name in top_names(one)}
    for name in tops.keys() - {"..", "__pycache__"}:
        (site / name).symlink_to(tops[name].locate_file(name))
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-deps", "--no-compile", wheel], check=True)
    # The demo would spend half a minute on all its digits.
    with np.load(digits := site / "feint/demo/assets/digits-test.npz") as arrays:
        few = {name: array[:1] for name, array in arrays.items()}
    np.savez(digits, **few)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return lambda line, folder: subprocess.run(
        [home / "bin/feint", *line.split()], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_it_holds_every_file_of_the_package(wheel):
    files = (file for file in (ROOT / "src/feint").rglob("*") if file.is_file() and not file.name.startswith("."))
    wanted = {file.relative_to(ROOT / "src").as_posix() for file in files if "__pycache__" not in file.parts}
    with ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("feint/")} == wanted


@pytest.mark.parametrize(("extra", "library"), [("onnx", "onnxruntime"), ("ray", "ray")])
def test_a_library_with_no_build_is_left_out_and_explained(extra, library, declared, monkeypatch):
    markers = [one.marker for one in map(Requirement, declared.requires) if one.name == library]
    for version, wanted in [("3.14", True), ("3.15", False)]:
        assert any(marker.evaluate({"extra": "all", "python_version": version}) for marker in markers) == wanted

    monkeypatch.setattr(metadata, "distributions", lambda name: [declared])
    for version, remedy in [((3, 14), rf"absent\. Run: pip install .*{library}$"), ((3, 15), "needs Python 3.14")]:
        monkeypatch.setattr("feint.io.extras.sys", SimpleNamespace(version_info=version))
        with pytest.raises(InputError, match=remedy):
            require("absent", extra)


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_it_imports_only_what_it_declares(declared):
    """In every module, and not only in those that the commands below reach."""
    core, optional = (
        {name for one in requirements(declared, extras) for name in top_names(metadata.distribution(one.name))}
        | {"feint", *sys.stdlib_module_names}
        for extras in ((), ("all",))
    )
    files = {".".join(file.relative_to(SOURCE).with_suffix("").parts): file for file in SOURCE.rglob("*.py")}
    trees = {name.removesuffix(".__init__"): ast.parse(file.read_bytes()) for name, file in files.items()}
    del trees["feint.demo.build"]  # it makes the demo's assets, and nothing imports it
    on_loading = {name for tree in trees.values() for name in imported(tree.body)}
    for module, tree in trees.items():
        assert {name.partition(".")[0] for name in imported(ast.walk(tree))} <= optional, module
        # A module may need an extra to load if no other module loads it along with itself.
        if not {name.partition(".")[0] for name in imported(tree.body)} <= core:
            assert not [name for name in on_loading if f"{name}.".startswith(f"{module}.")], module


def test_its_commands_run_with_no_extras(command, tmp_path):
    done = command("demo", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Adversarially trained" in (tmp_path / "feint-demo/report.html").read_text(encoding="utf-8")

    toy.write(tmp_path)
    (tmp_path / "model.py").write_text(Path(toy.__file__).read_text(encoding="utf-8"))
    done = command("evaluate model.py:net data.npz --eps 4/255 --out run --json", tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["robust_accuracy"] == toy.robust(*toy.samples(), toy.EPS).mean()
    assert (tmp_path / "run/report.html").is_file()

    (tmp_path / "net.onnx").write_bytes(b"any")
    done = command("evaluate net.onnx data.npz --eps 4/255", tmp_path)
    assert done.returncode == 2 and "pip install onnx onnxruntime" in done.stderr, done.stderr
