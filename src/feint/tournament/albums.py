"""Sets of 8-bit images. An album is one ZIP file of PNG files, so that it is whole or absent."""

import hashlib
import io
import stat
import struct
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np
from PIL import Image

from feint.core import atomic
from feint.core.errors import brief
from feint.io.readers.images import eight_bit

Named = tuple[str, np.ndarray]
"""A file's name, and its pixels, shaped (height, width, channels)."""
_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class Unusable(Exception):
    """Why an entry's file does not count."""


def encode(pixels: np.ndarray) -> bytes:
    """A PNG file with no filters and no compression.

    Noise hardly compresses. Pillow tries every filter even so, which would be most of the referee's time.
    """
    height, width, channels = pixels.shape
    rows = np.zeros((height, 1 + width * channels), np.uint8)
    rows[:, 1:] = pixels.reshape(height, -1)
    header = struct.pack(">2I5B", width, height, 8, 0 if channels == 1 else 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.data, 0), b"IEND")
    return _SIGNATURE + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def _decode(png: bytes) -> np.ndarray:
    """The inverse of `encode`, and of nothing else."""
    width, height = struct.unpack_from(">2I", png, 16)
    return np.frombuffer(zlib.decompress(png[41:-16]), np.uint8).reshape(height, -1)[:, 1:].reshape(height, width, -1)


def write_album(path: Path, images: Iterable[Named]) -> str:
    """Returns a digest of the names and pixels."""
    digest = hashlib.sha256()
    with atomic.writing(path) as file, ZipFile(file, "w") as album:
        for name, pixels in images:
            album.writestr(ZipInfo(name), encode(pixels))
            digest.update(repr((name, pixels.shape)).encode() + pixels.tobytes())
    return digest.hexdigest()


def read_album(path: Path) -> Iterator[Named]:
    with ZipFile(path) as album:
        yield from ((name, _decode(album.read(name))) for name in album.namelist())


def read_file(path: Path, most: int) -> bytes:
    """What an entry wrote, if it is a plain file of at most so many bytes. A pipe could block for ever."""
    try:
        found = path.lstat()
        if not stat.S_ISREG(found.st_mode):
            raise Unusable("is a link, or not a file")
        if found.st_size > most:
            raise Unusable(f"has {found.st_size:,} bytes, past the limit of {most:,}")
        return path.read_bytes()
    except FileNotFoundError:
        raise Unusable("is missing") from None
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None


def read_example(folder: Path, name: str, clean: np.ndarray) -> np.ndarray:
    """An attack's version of `clean`, in the same shape. As in 2017, it may be a JPEG file."""
    path = folder / name
    path = next((other for other in (path, path.with_suffix(".jpg")) if other.exists()), path)
    height, width, channels = clean.shape
    file = io.BytesIO(read_file(path, 16 * height * width + (1 << 20)))
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=["PNG", "JPEG"]) as image:
            if image.size != (width, height):  # known before any pixel is unpacked
                raise Unusable(f"is {image.height} by {image.width} pixels, not {height} by {width}")
            return np.atleast_3d(np.asarray(eight_bit(image, name).convert("L" if channels == 1 else "RGB")))
    except Unusable:
        raise
    except Image.UnidentifiedImageError:
        raise Unusable("is not a PNG file") from None
    except Exception as error:  # each decoder fails in its own way
        raise Unusable(f"cannot be decoded ({brief(error)})") from None


def clipped(pixels: np.ndarray, clean: np.ndarray, eps: int) -> np.ndarray:
    """`pixels`, brought within `eps` grey levels of `clean`."""
    return np.clip(pixels, clean - np.minimum(clean, eps), clean + np.minimum(255 - clean, eps))
