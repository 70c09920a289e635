from pathlib import Path

from toy_scenes import write_coco


def prepare():
    write_coco(Path("coco"))
    Path("detector.py").write_text("from toy_scenes import Cells\n\nnet = Cells()\n")


def check(names):
    assert names["miou"].attacked[0] < 0.95 < names["miou"].clean
    assert len(list(Path("dag-run/adversarial").glob("*.png"))) == 3
