"""COCO files as people have them, and published kinds of model."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pycocotools import mask as coder
from torchvision import models
from toy_scenes import NAMES, Cells, Colours, scenes, write_coco

import feint
from feint.attacks import BIM, DAG
from feint.core.errors import InputError
from feint.io.scenes import find_scenes
from feint.io.scenes.coco import Coco

EPS, ONE_STEP = feint.Linf(8 / 255), BIM(steps=1, step_size=8 / 255)
IMAGES, TARGETS, MASKS = scenes()


def figures(model, data):
    measures = feint.attack(model, data, EPS, ONE_STEP).measures
    return [(measure.clean, *measure.attacked) for measure in measures.values()]


def each(name, change):
    return lambda content: [entry.update(change(entry)) for entry in content[name]]


def named(model, names):
    model.class_names = names
    return model


def as_runs(compressed):
    def change(entry):
        number = entry["image_id"] - 10
        runs = coder.encode(np.asfortranarray(MASKS[number] == entry["category_id"], np.uint8))
        turns = np.flatnonzero(np.diff((MASKS[number] == entry["category_id"]).numpy().ravel("F"), prepend=False))
        counts = np.diff(turns, prepend=0, append=MASKS[number].numel()).tolist()
        return {"segmentation": runs | {"counts": runs["counts"].decode() if compressed else counts}}

    return each("annotations", change)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"file": "annotations/instances_val2017.json", "pictures": "val2017"},
        {"file": "_annotations.coco.json", "pictures": "."},
        {"file": "labels.json", "pictures": "data"},
        {
            "file": "result.json",
            "pictures": "mine",
            "edit": each("images", lambda e: {"file_name": "C:\\a\\" + e["file_name"]}),
        },
        {"edit": each("images", lambda entry: {"width": str(entry["width"])})},
        {"edit": lambda content: [content[name].reverse() for name in content]},
    ],
)
def test_layouts(layout, tmp_path):
    assert figures(Cells(), write_coco(tmp_path, **layout)) == figures(Cells(), (IMAGES, TARGETS))


@pytest.mark.parametrize("edit", [lambda content: None, as_runs(True), as_runs(False)])
def test_polygons_and_runs_give_the_masks(edit, tmp_path):
    album = Coco(write_coco(tmp_path, edit) / "instances_val.json", None, 0)
    album.bind(None, 4)
    assert all((album.mask(row, mask.shape) == mask.numpy()).all() for row, mask in enumerate(MASKS))


def test_compressed_runs_of_any_length_are_read(tmp_path):
    draw = np.random.default_rng(0)
    for share in (0, 0.001, 0.02, 0.5, 1):
        inside = (draw.random((300, 200)) < share).cumsum(1) % 2
        runs = coder.encode(np.asfortranarray(inside, np.uint8))
        change = {"segmentation": runs | {"counts": runs["counts"].decode()}, "category_id": 1}
        album = Coco(write_coco(tmp_path, each("annotations", lambda _, to=change: to)) / "instances_val.json", None, 0)
        album.bind(None, 2)
        assert (album.mask(0, inside.shape) == inside).all()


def test_names_outrank_ids_and_unknown_ones_are_left_out(tmp_path):
    def renumber(content):
        each("annotations", lambda entry: {"category_id": 90 - entry["category_id"]})(content)
        each("categories", lambda entry: {"id": 90 - entry["id"], "name": entry["name"].upper()})(content)

    folder = write_coco(tmp_path, renumber)
    assert figures(named(Cells(), ["N/A", *NAMES]), folder) == figures(Cells(), (IMAGES, TARGETS))
    assert figures(named(Colours(), ["__background__", *NAMES]), folder) == figures(Colours(), (IMAGES, MASKS))
    result = feint.attack(named(Cells(), {1: "red", 2: "green"}), folder, EPS, ONE_STEP)
    assert result.measures["mAP"].clean == 1
    assert any("no class called BLUE" in note for note in result.notes)
    assert "next to nothing" in feint.attack(Cells(), folder, EPS, ONE_STEP).summary.caveat
    with pytest.raises(InputError, match="the model has 4 classes"):
        figures(Colours(), folder)


def test_a_crowd_is_neither_found_nor_missed(tmp_path):
    def crowd(content):
        content["annotations"][0] |= {"iscrowd": 1, "bbox": [0, 0, 16, 6]}

    assert figures(Cells(), write_coco(tmp_path, crowd))[0][0] == 1


def test_annotations_may_ignore_the_exif_orientation(tmp_path):
    write_coco(tmp_path)
    image, exif = Image.open(tmp_path / "val/0.png").copy(), Image.Exif()
    exif[274] = 6
    image.save(tmp_path / "val/0.png", exif=exif)
    assert figures(Cells(), tmp_path)[0][0] == 1


@pytest.mark.parametrize(
    ("model", "edit", "message"),
    [
        (Cells(), lambda content: content.pop("categories"), "KeyError: 'categories'"),
        (Cells(), each("images", lambda entry: {"width": 99}), "its annotations are for 99 by 12"),
        (Cells(), each("images", lambda entry: {"file_name": "gone.png"}), "Cannot find gone.png"),
        (Cells(), each("images", lambda entry: {"id": 10}), "two images have one id"),
        (Cells(), each("annotations", lambda entry: {"bbox": [0, 0, -1, 2]}), "needs a bbox"),
        (Cells(), each("annotations", lambda entry: {"category_id": 7}), "no category has the id 7"),
        (Cells(), each("annotations", lambda entry: {"iscrowd": 1}), "there is no score"),
        (Colours(), each("annotations", lambda entry: {"segmentation": []}), "needs a segmentation"),
        (Colours(), each("annotations", lambda entry: {"segmentation": [[0, 0, 1e9, 0, 5, 5]]}), "far outside"),
        (Colours(), each("annotations", lambda entry: {"segmentation": {"size": [9, 9], "counts": [81]}}), "is sized"),
        (Colours(), each("annotations", lambda entry: {"segmentation": {"size": [12, 16], "counts": "121"}}), "add up"),
        ("torchvision:resnet18", lambda content: None, "no detector or segmenter"),
    ],
)
def test_refusals(model, edit, message, tmp_path):
    with pytest.raises(InputError, match=message):
        figures(model, write_coco(tmp_path, edit))


def test_other_data_is_left_to_other_readers(tmp_path):
    (tmp_path / "metadata.json").write_text(json.dumps({"images": 3}))
    x = torch.zeros(4, 3, 8, 8)
    others = [tmp_path, "hf:mnist", x, (x, torch.zeros(4)), (x, torch.eye(4)), [(x[0], 1), (x[1], 2)], [x[0], x[1]]]
    others += [list(x[:, :2]), torch.utils.data.Subset(x[:, :2], [0, 1])]
    assert [find_scenes(data) for data in others] == [None] * len(others)


def test_a_hub_detector_is_judged_as_users_run_it(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    labels = dict(enumerate(NAMES[::-1]))
    config = transformers.YolosConfig(
        image_size=[32, 32], num_detection_tokens=5, id2label=labels, initializer_range=0.2, **sizes
    )
    net = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})

    def detect(file):
        image = Image.open(file)
        with torch.no_grad():
            outputs = net(processor(image, return_tensors="pt")["pixel_values"])
        return processor.post_process_object_detection(outputs, 0, [image.size[::-1]])[0]

    def as_seen(content):
        for entry in content["annotations"]:
            found = detect(tmp_path / f"coco/val/{entry['image_id'] - 10}.png")
            box, label = found["boxes"][entry["id"] % 2], int(found["labels"][entry["id"] % 2])
            entry |= {"bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()], "category_id": 3 - label}

    net.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    folder = write_coco(tmp_path / "coco", as_seen)
    result = feint.attack(f"hf:{tmp_path / 'model'}", folder, feint.Linf(32 / 255), DAG(steps=8), out=tmp_path / "run")
    assert result.measures["mAP"].attacked[0] < result.measures["mAP"].clean / 2
    for record, file in zip(result.rows.record, sorted((tmp_path / "run/adversarial").glob("*.png")), strict=True):
        assert record["attacked"][0]["scores"] == pytest.approx(sorted(detect(file)["scores"].tolist())[::-1], abs=1e-6)


def test_a_hub_segmenter_is_judged_as_users_run_it(tmp_path):
    torch.manual_seed(0)
    blocks = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1], "mlp_ratios": [1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, patch_sizes=[3], strides=[2], decoder_hidden_size=8, num_labels=3, **blocks
    )
    net = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 20, "width": 20})

    def segment(image):
        with torch.no_grad():
            outputs = net(**processor(image, return_tensors="pt"))
        return processor.post_process_semantic_segmentation(outputs, [image.shape[1:]])[0]

    net.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    images = list(torch.randint(256, (2, 3, 12, 16), dtype=torch.uint8))
    masks = list(map(segment, images))
    result = feint.attack(f"hf:{tmp_path}", (images, masks), EPS, DAG(steps=4))
    kept = [segment((255 * x).round().byte()) == mask for x, mask in zip(result.adversarial, masks, strict=True)]
    assert result.measures["Pixel accuracy"][:2] == (1, [pytest.approx(float(torch.stack(kept).float().mean()))])
    assert result.measures["Pixel accuracy"].attacked[0] < 0.95


def test_faster_rcnn_loses_its_own_detections():
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 4), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    backbone.out_channels = 8
    detection = models.detection
    net = detection.FasterRCNN(
        backbone,
        min_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((12,),), ((1.0,),)),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=detection.faster_rcnn.MultiScaleRoIAlign(["0"], 2, 1),
        box_head=torch.nn.Flatten(),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 3),
    ).eval()
    images = [torch.rand(3, 24, 24), torch.rand(3, 20, 28)]
    targets = [{name: values[:2].detach() for name, values in net([x])[0].items()} for x in images]
    result = feint.evaluate(net.train(), (images, targets), feint.Linf(0.1), effort="quick")
    assert result.measures["mAP"].attacked[0] < result.measures["mAP"].clean / 4
    assert net.training
