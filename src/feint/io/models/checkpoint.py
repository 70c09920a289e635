"""The files of `torch.save`, in the zip format and in the format before PyTorch 1.6, read without running any code.

Objects other than containers, scalars and tensors become placeholders, and a tensor's data is read only on demand.
"""

import io
import mmap
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.core.errors import InputError, brief
from feint.io.models.unpickler import Global, Placeholder, read_pickle
from feint.io.source import refuse_oversize

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_MAX_COMPRESSED_PICKLE_BYTES = 2**26
_MAX_RANK = 64
_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "QInt32Storage": torch.int32,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}
_DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
# Nothing is ever called, so this is no security boundary: it tells the user that a file is malicious.
_SYSTEM_MODULES = {"importlib", "nt", "os", "posix", "runpy", "shutil", "socket", "subprocess"}
_SYSTEM_FUNCTION = re.compile(r"(builtins|__builtin__|_?io)\.(__import__|compile|eval|exec|execfile|open)")


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    load: Callable[[], Tensor]


@dataclass(frozen=True, eq=False)
class _Storage:
    key: str
    dtype: torch.dtype
    byte_count: int
    view_offset: int
    """In elements. Before PyTorch 1.0 a storage could be a view of another."""


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Any]:
    """The content of a torch or safetensors file, with a `LazyTensor` for each tensor, valid inside the block."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path of the weights.")
    with ExitStack() as resources:
        with refusing_damage(path):
            if path.suffix == ".safetensors":
                content = _read_safetensors(path, resources)
            else:
                content = _TorchFile(path, resources).content
        yield content


def load_checkpoint(path: Path) -> Any:
    """As `torch.load` onto the CPU, for the tensors in nested dicts and lists."""
    with open_checkpoint(path) as content, refusing_damage(path):
        root = [content]
        for _, container in walk_containers(root):
            for key, value in list(_get_items(container)):
                if isinstance(value, LazyTensor) and not isinstance(container, tuple):
                    container[key] = value.load()
        return root[0]


def walk_containers(content: Any) -> Iterator[tuple[str, Any]]:
    """Each dict, list and tuple in `content` once, breadth first, with its dotted key."""
    queue, visited_ids = [("", content)], {id(content)}
    for key_path, container in queue:
        for key, value in _get_items(container):
            if isinstance(value, dict | list | tuple) and value and id(value) not in visited_ids:
                visited_ids.add(id(value))
                queue.append((f"{key_path}.{key}".removeprefix(".")[:200], value))
        yield key_path, container


def _get_items(container: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, dict):
        return iter(container.items())
    return enumerate(container if isinstance(container, list | tuple) else ())


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Report a failure to read `path`, or to load one of its tensors, as an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"Cannot read weights from {path} ({brief(error)}). Save or fetch it again.") from None


def _read_safetensors(path: Path, resources: ExitStack) -> dict[str, LazyTensor]:
    from safetensors import safe_open

    file = resources.enter_context(safe_open(path, "pt"))
    keys = file.keys()
    return {key: LazyTensor(tuple(file.get_slice(key).get_shape()), partial(file.get_tensor, key)) for key in keys}


class _TorchFile:
    def __init__(self, path: Path, resources: ExitStack) -> None:
        self._path = path
        self._storages: dict[str, _Storage] = {}
        self._readers: dict[str, Callable[[], bytes]] = {}
        self._buffers: dict[str, bytearray] = {}
        file = resources.enter_context(path.open("rb"))
        if file.read(4) == b"PK\x03\x04":
            self.content = self._read_zip(resources.enter_context(zipfile.ZipFile(file)))
        else:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.content = self._read_legacy(resources.enter_context(mapping))

    def _read_zip(self, archive: zipfile.ZipFile) -> Any:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "constants.pkl" in entries or "data.pkl" not in entries:
            raise ValueError("it is a TorchScript, torch.export or other archive, and no file of torch.save")
        refuse_oversize(sum(entry.file_size for entry in entries.values() if entry.compress_type), str(self._path))
        file_size = self._path.stat().st_size
        if any(entry.compress_size > file_size for entry in entries.values()):
            raise ValueError("its directory declares more bytes than the file holds")
        if entries["data.pkl"].file_size > max(file_size, _MAX_COMPRESSED_PICKLE_BYTES):
            raise ValueError(f"its pickle unpacks to more than {_MAX_COMPRESSED_PICKLE_BYTES:,} bytes")
        if "byteorder" in entries and _read_entry(archive, entries["byteorder"], 6) != b"little":
            raise ValueError("it is big-endian")
        content = self._read_pickle(io.BytesIO(_read_entry(archive, entries["data.pkl"])))
        for key, storage in self._storages.items():
            entry = entries.get(f"data/{key}")
            if entry is None or entry.file_size < storage.byte_count:
                raise ValueError(f"storage {key} declares {storage.byte_count:,} bytes, more than the file holds")
            self._readers[key] = partial(_read_entry, archive, entry, storage.byte_count)
        return content

    def _read_legacy(self, mapping: mmap.mmap) -> Any:
        """Five pickles (magic number, version, system, content, storage keys), then each storage after its length."""
        if mapping[:1] not in (b"\x80", b"L") or self._read_pickle(mapping) != _LEGACY_MAGIC_NUMBER:
            raise ValueError(f"it is no file of torch.save, and starts with {mapping[:24]!r}")
        _, _, content, keys = (self._read_pickle(mapping) for _ in range(4))
        offset = mapping.tell()
        for key in keys:
            storage = self._storages[_check_key(key)]
            start, offset = offset + 8, offset + 8 + storage.byte_count
            if offset > len(mapping):
                raise ValueError(f"storage {key} declares {storage.byte_count:,} bytes, more than the file holds")
            if struct.unpack("<q", mapping[start - 8 : start])[0] * storage.dtype.itemsize != storage.byte_count:
                raise ValueError(f"storage {key} has two different lengths")
            self._readers[key] = partial(_read_range, mapping, start, offset)
        return content

    def _read_pickle(self, stream: Any) -> Any:
        return read_pickle(stream, self._reduce, self._register_storage)

    def _register_storage(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":
            return Placeholder()
        _, storage_type, key, _, element_count, *rest = persistent_id[:6]
        dtype = _STORAGE_DTYPES[storage_type.name.rpartition(".")[2]]
        element_count, view_offset = _check_sizes((element_count, rest[0][1] if rest and rest[0] else 0))
        storage = _Storage(_check_key(key), dtype, element_count * dtype.itemsize, view_offset)
        self._storages.setdefault(key, storage)
        return storage

    def _reduce(self, name: str, arguments: tuple[Any, ...]) -> Any:
        module, _, function = name.rpartition(".")
        if name.partition(".")[0] in _SYSTEM_MODULES or _SYSTEM_FUNCTION.fullmatch(name):
            raise InputError(f"{self._path} calls {name!r:.80}, so unpickling it could run code. Do not trust it.")
        if name == "torch.Size":
            return _check_sizes(arguments[0])
        if module not in ("torch._utils", "torch._tensor", "torch.nn.parameter"):
            return Placeholder()
        match function, arguments:
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *_):
                return self._make_tensor(storage, offset, shape, strides, storage.dtype)
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, Global(dtype_name), *_):
                return self._make_tensor(storage, offset, shape, strides, _DTYPES[dtype_name])
            case "_rebuild_parameter" | "_rebuild_parameter_with_state" | "Parameter", (tensor, *_):
                return tensor
            case "_rebuild_from_type_v2" | "_rebuild_from_type", (Global(inner_name), _, inner_arguments, _):
                return self._reduce(inner_name, inner_arguments)
            case "_rebuild_qtensor", (storage, offset, shape, strides, (_, *quantization), *_):
                integers = self._make_tensor(storage, offset, shape, strides, storage.dtype)
                return LazyTensor(integers.shape, partial(_load_quantized, integers, quantization))
            case "_rebuild_sparse_tensor", (_, (LazyTensor() as indices, LazyTensor() as values, tuple(shape), *_)):
                return LazyTensor(_check_sizes(shape), partial(_load_sparse, indices, values, shape))
        return Placeholder()

    def _make_tensor(self, storage: _Storage, offset: Any, shape: Any, strides: Any, dtype: torch.dtype) -> LazyTensor:
        shape, strides, (offset,) = _check_sizes(shape), _check_sizes(strides), _check_sizes((offset,))

        def load_tensor() -> Tensor:
            if 0 in shape:
                return torch.empty(shape, dtype=dtype)
            if storage.key not in self._buffers:
                self._buffers[storage.key] = bytearray(self._readers[storage.key]())
            elements = torch.frombuffer(self._buffers[storage.key], dtype=dtype)
            return elements.as_strided(shape, strides, storage.view_offset + offset)

        return LazyTensor(shape, load_tensor)


def _read_range(mapping: mmap.mmap, start: int, stop: int) -> bytes:
    return mapping[start:stop]


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, byte_count: int | None = None) -> bytes:
    # After torch.serialization.set_crc32_options(False) the checksums are zero. zipfile skips one that is absent.
    if getattr(entry, "CRC", None) == 0:
        del entry.CRC
    with archive.open(entry) as stream:
        return stream.read(entry.file_size if byte_count is None else byte_count)


def _check_key(key: Any) -> str:
    if not isinstance(key, str) or len(key) > 64:
        raise ValueError("a storage key is no short string")
    return key


def _check_sizes(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > _MAX_RANK or not all(isinstance(size, int) and 0 <= size < 2**63 for size in sizes):
        raise ValueError("a tensor has an invalid shape, stride or offset")
    return tuple(sizes)


def _load_quantized(integers: LazyTensor, quantization: list[Any]) -> Tensor:
    values: list[Any] = [value.load() if isinstance(value, LazyTensor) else value for value in quantization]
    make = torch._make_per_tensor_quantized_tensor if len(values) == 2 else torch._make_per_channel_quantized_tensor
    return make(integers.load(), *values)


def _load_sparse(indices: LazyTensor, values: LazyTensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(indices.load(), values.load(), shape, check_invariants=True)
