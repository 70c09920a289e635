import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from feint.io import prepare
from feint.io.card import Card, Published


def save(task, folder, names):
    for pixels, name in zip(task.pixels, names, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(folder / name, "PNG")
    return folder


def by_class(task, folder, classes):
    return save(task, folder, [f"{classes[y]}/{row:02}.png" for row, y in enumerate(task.y)])


def with_classes(task, classes):
    return nn.Sequential(task.net, nn.Linear(3, classes))


def labels_by_folder(model, folder):
    _, data = prepare(model, folder)
    return {name.partition("/")[0]: label for name, label in zip(data.names, data.labels, strict=True)}


@pytest.mark.parametrize("classes", [("0", "1", "2"), ("ant", "bee", "cow")])
def test_class_folders(task, tmp_path, classes):
    by_class(task, tmp_path, classes)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    (tmp_path / classes[0] / "._00.png").write_bytes(b"\0")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / classes[0] / "00.png").rename(tmp_path / classes[0] / "00.PNG")
    data = task.assert_read(tmp_path, limit=11)
    assert (len(data), data.class_names) == (11, list(classes))


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (20, {"2": 2, "10": 10, "007": 7}),
        (10, {"cat": 3, "Ship": 8, "dog": 5}),
        (1000, {"n01443537": 1, "n02102040": 217, "n03888257": 701}),
        (1000, {"goldfish": 1, "English_springer": 217, "parachute": 701}),
    ],
)
def test_absent_classes(task, tmp_path, classes, expected):
    assert labels_by_folder(with_classes(task, classes), by_class(task, tmp_path, list(expected))) == expected


def test_the_models_own_class_names(task, tmp_path, refused):
    model = Published(task.net, card=Card(class_names=["zebra", "sea lion, seal", "ant"]))
    by_class(task, tmp_path, ["Zebra", "sea_lion", "ant"])
    assert labels_by_folder(model, tmp_path) == {"Zebra": 0, "sea_lion": 1, "ant": 2}
    twice = Published(with_classes(task, 4), card=Card(class_names=["zebra", "sea lion", "ant", "ant"]))
    refused("'ant' fits the classes", twice, tmp_path)


def test_names_that_nothing_numbers(task, tmp_path, refused):
    model = with_classes(task, 4)
    refused("classes.txt", model, by_class(task, tmp_path, "acd"))
    (tmp_path / "b").mkdir()
    assert labels_by_folder(model, tmp_path) == {"a": 0, "c": 2, "d": 3}
    (tmp_path / "classes.txt").write_text("d\nc\nb\na\n")
    assert labels_by_folder(model, tmp_path) == {"a": 3, "c": 1, "d": 0}


def test_plain_folder(task, tmp_path):
    _, data = prepare(task.net, save(task, tmp_path, ["<script>.png", "=SUM(A1).png"]))
    assert (data.labels, data.names) == (None, ["<script>.png", "=SUM(A1).png"])
    assert torch.equal(data.read(data.index), task.x[:2])


def test_image_modes(task, tmp_path):
    rgb = task.pixels[0].permute(1, 2, 0).numpy()
    image, grey = Image.fromarray(rgb), rgb[..., 0]
    exif = Image.Exif()
    exif[274] = 6
    image.convert("RGBA").save(tmp_path / "a.png")
    image.convert("CMYK").save(tmp_path / "b.tif")
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "c.png", exif=exif)
    indexed = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(8, 6))
    indexed.putpalette(rgb.flatten().tolist())
    indexed.save(tmp_path / "d.png")
    Image.fromarray(grey).save(tmp_path / "e.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "f.png")
    Image.new("RGB", (30, 20), (255, 255, 255)).save(tmp_path / "g.JPG")
    _, data = prepare(task.net, tmp_path)
    expected = [task.x[0]] * 4 + [task.x[0, :1].expand(3, 8, 6)] * 2 + [torch.ones(3, 8, 6)]
    assert torch.equal(data.read(data.index), torch.stack(expected))
    assert "8 by 6" in data.notes[0]


def test_a_grey_model(task, tmp_path):
    Image.fromarray(task.pixels[0, 0].numpy()).save(tmp_path / "a.png")
    _, data = prepare(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), tmp_path)
    assert torch.equal(data.read(data.index), task.x[:1, :1])


def test_bad_folders(task, tmp_path, refused):
    refused("no images", task.net, tmp_path)
    refused("splits", task.net, by_class(task, tmp_path / "splits", ["train", "val", "test"]))
    refused("5/08.png is 5", task.net, by_class(task, tmp_path / "range", "015"))
    path = by_class(task, tmp_path / "cut", "012") / "2/11.png"
    path.write_bytes(path.read_bytes()[:-60])
    refused("11.png.*truncated", task.net, tmp_path / "cut")
    Image.new("1", (9000, 9000)).save(path)
    refused("11.png unpacks past the limit", task.net, tmp_path / "cut")


@pytest.fixture
def table(task, tmp_path):
    """Writes the task as images and a CSV, whose order is not that of the names."""
    save(task, tmp_path, [f"images/i{20 - row}.png" for row in range(12)])

    def write(header, line, end="\n"):
        rows = [line.format(id=f"i{20 - n}", y=y, one=y + 1, name="abc"[y]) for n, y in enumerate(task.y.tolist())]
        (tmp_path / "labels.csv").write_bytes((header + end.join(rows) + end).encode())
        return tmp_path

    return write


@pytest.mark.parametrize(
    "form",
    [
        ("filename,label\n", "{id}.png,{y}"),
        ("", "{id}.png,{y}"),
        ("", "{id}.png,{y}.000000e+00"),
        ("picture,digit\n", "images/{id}.png,{y}.0"),
        ("id,Class Name,path\n", "7,{name},images\\{id}.png"),
        ("\ufeffLabel;FileName;\r\n;;\r\n", '{y}; "{id}.png";', "\r\n\r\n"),
        ("My labels, 2024\n\nfile\tlabel\n", "{id}\t{y}"),
        ("ImageId,URL,TrueLabel,TargetClass\n", "{id},,{one},1"),
    ],
)
def test_label_csv(task, table, form):
    folder = table(*form)
    assert task.assert_read(folder).names[0] == "images/i20.png"
    task.assert_read(folder / "labels.csv")


def test_nips_labels_suit_a_model_with_a_background_class(task, table):
    _, data = prepare(with_classes(task, 1001), table("ImageId,TrueLabel\n", "{id},{one}"))
    assert data.labels.tolist() == (task.y + 1).tolist()


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("file,label\nabsent.png,0\n", "Line 2 .*absent.png"),
        ("file,label\ni9,2\n", "Line 14 .* repeats"),
        ("a,b,c\n", "which column"),
    ],
)
def test_bad_csv(task, table, refused, header, pattern):
    refused(pattern, task.net, table(header, "{id},{y}"))


def test_bad_csv_labels_and_encoding(task, table, refused):
    path = table("file,label\n", "{id},{y}") / "labels.csv"
    text = path.read_text()
    for label in ("", "N/A", "1.5", "1.000", "one"):
        path.write_text(text.replace("i15,1", f"i15,{label}"))
        refused("Line 7 .* label", task.net, path)
    path.write_text(text, encoding="utf-16")
    refused("UTF-8", task.net, path)
    path.write_text(text.replace("i1", "j").replace("i2", "k").replace("i9", "l"))
    refused("names none of the images", task.net, path.parent)


@pytest.mark.parametrize("listed", ["name\na\nb\nc\nd\n", "a\nb\nc\n"])
def test_a_class_list_of_another_length_is_refused(task, tmp_path, refused, listed):
    (by_class(task, tmp_path, "abc") / "classes.txt").write_text(listed)
    refused("classes.txt .* the model has 4", with_classes(task, 4), tmp_path)


@pytest.mark.parametrize("with_table", [False, True])
def test_a_class_list_names_numbered_classes(task, tmp_path, with_table):
    (by_class(task, tmp_path, "012") / "classes.txt").write_text("red\ngreen\nblue\n")
    if with_table:
        (tmp_path / "labels.csv").write_text("".join(f"{row:02}.png,{y}\n" for row, y in enumerate(task.y)))
    assert task.assert_read(tmp_path).class_names == ["red", "green", "blue"]


def test_a_run_among_the_classes_is_no_class(task, tmp_path):
    save(task, by_class(task, tmp_path, "bcd"), ["adversarial/images/0.png"])
    (tmp_path / "adversarial/run.json").write_text("{}")
    assert len(task.assert_read(tmp_path)) == 12
