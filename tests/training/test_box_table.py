"""Files of boxes, as people save them."""

import numpy as np
import pytest
import torch

from feint import InputError, training
from feint.core.data import Data
from feint.training.box_table import read_boxes


def read(tmp_path, text):
    (path := tmp_path / "boxes.csv").write_bytes(text.encode())
    return read_boxes(path, Data(np.arange(2), None, None), torch.Size([1, 28, 28]), training.BoxCrops(), False)


@pytest.mark.parametrize(
    "text",
    [
        "1,2,10.5,20\n3,4,15,25\n",
        "1 2 10.5 20\n3 4 15 25",
        "\ufeffBoxes of 2 images\r\n\r\nLeft;Top;Right;Bottom\r\n1;2;10,5;20\r\n3;4;15;25\r\n;;;\r\n",
        ",file,x_min,x_max,y_min,y_max\n0,a.png,1,10.5,2,20\n1,b.png,3,15,4,25\n",
    ],
)
def test_columns_are_read_by_their_headings(tmp_path, text):
    assert read(tmp_path, text).tolist() == [[1, 2, 10.5, 20], [3, 4, 15, 25]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x,y,width,height\n1,2,10,20\n3,4,15,25\n", "columns .* are x, y, width, height"),
        ("1,2,10,20\n3,,15,25\n", "Line 2"),
        ("0,1,2,10,20\n1,3,4,15,25\n", "Line 1"),
        ("1,2,10,20\n" * 3, "for 2 samples"),
        ("1,2,10,20\n0.1,0.1,0.9,0.9\n", "in pixels"),
        ("", "shaped"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, text)
