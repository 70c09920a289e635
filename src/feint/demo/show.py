"""The demo itself."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

from feint.api import evaluate
from feint.core import atomic
from feint.core.errors import InputError
from feint.core.norms import Linf
from feint.core.progress import progress_bar
from feint.core.text import percent
from feint.demo import ASSETS, EPS
from feint.report import gallery_picture, print_summary, render

_MODELS = {"Plain": "plain_model", "Adversarially trained": "robust_model", "Certified training": "certified_model"}


def show(out: str | Path) -> tuple[Path, Path]:
    """Evaluate the models and print the outcome. Returns the picture and the report that it writes."""
    picture, report = Path(out) / "examples.png", Path(out) / "report.html"
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
        others = {entry for entry in Path(out).iterdir() if not entry.name.startswith(".")} - {picture, report}
    except OSError as error:
        raise InputError(f"The demo cannot write to {out} ({error.strerror}). Choose another --out.") from None
    if others and (picture.exists() or report.exists()):
        raise InputError(f"The demo would overwrite files in {out}, which is not its own. Choose another --out.")
    threats, results = [Linf(EPS * quarters / 4) for quarters in range(1, 5)], {}
    console, table = Console(), Table("Accuracy")
    for name, function in _MODELS.items():
        with progress_bar(name) as bar:
            model = f"{ASSETS.parent / 'models.py'}:{function}"
            results[name] = evaluate(model, ASSETS / "digits-test.npz", threats, progress=bar)
        print_summary(results[name], name)
        console.line()
        table.add_column(name, justify="right")
    table.add_row("Clean", *(percent(result.clean_accuracy, result.samples) for result in results.values()))
    for at, threat in enumerate(threats):
        table.add_row(str(threat), *(percent(r.curve[at].accuracy, r.samples) for r in results.values()))
    table.add_row(f"Proved at {threats[-1]}", *(percent(r.certified_accuracy, r.samples) for r in results.values()))
    console.print(table)
    with atomic.writing(picture) as file:
        gallery_picture(results).save(file, "PNG")
    atomic.write_text(report, render(results))
    return picture, report
