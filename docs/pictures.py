"""Makes the pictures in threats.md, by running the commands on that page, and the README's `report`.

python docs/pictures.py [NAME ...]
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

from PIL import Image

import feint
from feint.cli import main
from feint.report import gallery_picture

DOCS = Path(__file__).resolve().parent


def commands() -> dict[str, list[str]]:
    """The arguments of each command on the page, up to `--out`, by the name that follows it."""
    page = (DOCS / "threats.md").read_text(encoding="utf-8")
    variables = dict(re.findall(r"^([A-Z]+)=(\S+)$", page, re.MULTILINE))
    lines = re.findall(r"^feint (.* --out) (\S+)$", page, re.MULTILINE)
    return {name: shlex.split(Template(line).substitute(variables)) for line, name in lines}


def run(*words: str) -> None:
    if status := main(words):
        sys.exit(status)


def gallery(name: str, folder: str) -> Image.Image:
    run(*commands()[name], folder)
    return gallery_picture({name: feint.load(folder)}, columns=6)


def report(folder: str) -> Image.Image:
    """The top of a report on the demo's robust model, as Chromium shows it."""
    browser = shutil.which("chromium") or sys.exit("The picture of the report needs chromium on the path.")
    files = "src/feint/demo/models.py:robust_model", "src/feint/demo/assets/digits-test.npz"
    run("evaluate", *files, "--eps", "0.2,0.25,0.3", "--limit", "200", "--out", folder)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync hide-scrollbars window-size=1100,1130 force-device-scale-factor=0.75"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"  # it does not start as root otherwise
    places = [
        f"--user-data-dir={folder}/profile",
        f"--screenshot={folder}/top.png",
        Path(folder, "report.html").as_uri(),
    ]
    subprocess.run([browser, *(f"--{flag}" for flag in flags.split()), *places], check=True, capture_output=True)
    return Image.open(f"{folder}/top.png").convert("RGB")


if __name__ == "__main__":
    os.chdir(DOCS.parent)
    for name in sys.argv[1:] or [*commands(), "report"]:
        with TemporaryDirectory() as folder:
            picture = report(folder) if name == "report" else gallery(name, folder)
        picture.quantize(64).save(DOCS / "pictures" / f"{name}.png", optimize=True)
