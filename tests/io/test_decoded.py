"""Images that are decoded once."""

import io
import pickle
import tempfile
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from feint.io.readers.decoded import Decoded

IMAGES = torch.randint(256, (12, 80, 80, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


class Reader:
    def __init__(self):
        self.asked = []

    def __call__(self, positions):
        with warnings.catch_warnings(action="ignore"):
            self.asked += positions.tolist()
            return IMAGES[positions].permute(0, 3, 1, 2)


def reads_alike(read):
    draws = np.random.default_rng(0).integers(len(IMAGES), size=(8, 5))
    return all(torch.equal(read(at), IMAGES[at].permute(0, 3, 1, 2)) for at in [*draws, np.arange(len(IMAGES))])


@pytest.mark.parametrize("threads", [1, 3])
def test_each_image_is_decoded_once_in_any_order(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    reader, filters = Reader(), list(warnings.filters)
    read = Decoded(reader)
    assert reads_alike(read)
    assert sorted(reader.asked) == list(range(len(IMAGES))) and warnings.filters == filters
    assert reads_alike(pickle.loads(pickle.dumps(read)))


def test_what_the_disk_cannot_spare_is_decoded_again(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=4 * 5 * IMAGES[0].nbytes))
    read = Decoded(reader := Reader())
    assert reads_alike(read)
    reader.asked.clear()
    read(np.arange(len(IMAGES)))
    assert len(reader.asked) == len(IMAGES) - 5


def test_a_disk_that_fills_up_gets_its_space_back(monkeypatch):
    class Small(io.BytesIO):
        def write(self, content):
            if self.tell() > 3 * IMAGES[0].nbytes:
                raise OSError("No space left on device")
            return super().write(content)

    monkeypatch.setattr(tempfile, "TemporaryFile", Small)
    assert reads_alike(read := Decoded(Reader())) and read._file.closed


def test_it_needs_no_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert reads_alike(Decoded(Reader()))
