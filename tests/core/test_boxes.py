import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import accuracy_score, jaccard_score

from feint.core.boxes import Detections, Objects, average_precision
from feint.core.segments import VOID, agreement, from_sketch, sketch, tally


def corners(boxes):
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


@pytest.mark.parametrize("seed", range(6))
def test_average_precision_is_cocos(seed):
    """Whole pixels and rounded scores make ties, and one image has more of a class than COCO counts."""
    draw, images, annotations, results = np.random.default_rng(seed), [], [], []
    for number, reported in enumerate([0, 5, 20, 20, 30, 400]):
        count = draw.integers(0, 7) if number < 5 else 4
        boxes = np.hstack([draw.integers(0, 6, (count, 2)), draw.integers(6, 12, (count, 2))])
        labels, crowd = draw.integers(1, 4, count), draw.random(count) < 0.25
        said = np.hstack([draw.integers(0, 6, (reported, 2)), draw.integers(4, 12, (reported, 2))])
        answers, scores = draw.choice([1, 1, 1, 2, 3, 4], reported), draw.random(reported).round(1)
        images.append((Detections.of(corners(said), answers, scores), Objects.of(corners(boxes), labels, crowd)))
        for box, label, many in zip(boxes.tolist(), labels.tolist(), crowd.tolist(), strict=True):
            entry = {"image_id": number, "category_id": label, "bbox": box, "iscrowd": many, "area": box[2] * box[3]}
            annotations.append(entry | {"id": len(annotations) + 1})
        for box, label, score in zip(said.tolist(), answers.tolist(), scores.tolist(), strict=True):
            results.append({"image_id": number, "category_id": label, "bbox": box, "score": score})
    truth = COCO()
    listed = {"images": [{"id": n} for n in range(6)], "categories": [{"id": n} for n in range(1, 5)]}
    truth.dataset = listed | {"annotations": annotations, "info": {}}
    truth.createIndex()
    reference = COCOeval(truth, truth.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    precision = average_precision(images)
    assert precision.mean() > 0
    assert [precision.mean(), precision[0], precision[5]] == pytest.approx(reference.stats[:3], abs=1e-9)


def test_mean_iou_is_over_all_scored_pixels_together():
    draw = np.random.default_rng(0)
    pairs = [(draw.integers(0, 6, size), draw.integers(VOID, 4, size)) for size in ((5, 7), (9, 3))]
    answer, truth = (np.concatenate([part.ravel() for part in column]) for column in zip(*pairs, strict=True))
    scored = truth[truth != VOID], answer[truth != VOID]
    expected = jaccard_score(*scored, average="macro"), accuracy_score(*scored)
    assert agreement(tally(*pair) for pair in pairs) == pytest.approx(expected)


def test_a_sketch_keeps_a_small_map_and_thins_a_large_one():
    classes = np.arange(12).reshape(3, 4)
    assert (from_sketch(sketch(classes)) == classes).all()
    assert from_sketch(sketch(np.zeros((480, 640), int))).shape == (120, 160)
