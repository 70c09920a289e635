"""Temporary files."""

import os
import tempfile

import numpy as np
import pytest
import torch

import feint
from feint.io.readers import open_data
from feint.io.scratch import scratch_file

X = np.random.default_rng(0).random((50, 4000), np.float32)


@pytest.mark.skipif(os.name != "posix", reason="Windows deletes the file when it is closed")
def test_a_file_is_private_has_no_name_and_goes_with_its_owner(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    owner = torch.nn.Identity()
    file = scratch_file(owner)
    status = os.fstat(file.fileno())
    assert status.st_nlink == 0 and not status.st_mode & 0o077 and not any(tmp_path.iterdir())
    del owner
    assert file.closed


def backwards(path):
    source = next(iter(open_data(path, None)))
    return np.concatenate([source.read(np.array([row])) for row in reversed(range(len(X)))])[::-1]


def test_only_what_is_compressed_or_streamed_needs_a_temporary_folder(monkeypatch, tmp_path):
    np.savez(tmp_path / "plain.npz", x=X)
    np.savez_compressed(tmp_path / "packed.npz", x=X)
    assert np.array_equal(backwards(tmp_path / "packed.npz"), X)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert np.array_equal(backwards(tmp_path / "plain.npz"), X)
    for data in (tmp_path / "packed.npz", iter(X)):
        with pytest.raises(feint.InputError, match="Set TMPDIR"):
            backwards(data)
