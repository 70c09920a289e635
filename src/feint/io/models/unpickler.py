"""A pickle interpreter that builds containers and scalars, and never imports or calls what the pickle names.

`pickle.Unpickler` with a restricted `find_class` is not enough for untrusted files: a few bytes can make it allocate
gigabytes for its memo, or hash a nested tuple for hours.
"""

import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_OPCODES = 2**22

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERAL_SUFFIXES = ("INT", "INT1", "INT2", "LONG", "LONG1", "LONG4", "FLOAT", "STRING", "UNICODE", "UNICODE8")
_BYTES_OPCODES = ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8")
_MAPPING_TYPES = {"collections.OrderedDict", "collections.defaultdict"}
_MAX_NAME_LENGTH = 1024


@dataclass(frozen=True, eq=False, slots=True)
class Global:
    """The qualified name of a class or function, which is never resolved."""

    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Placeholder:
    """An object that was not constructed."""


def read_pickle(
    stream: Any, reduce: Callable[[str, tuple[Any, ...]], Any], load_persistent: Callable[[Any], Any]
) -> Any:
    """The next pickle in `stream`, whose `read` must allocate no more than it returns.

    `reduce(name, arguments)` gives the value of a call, and `load_persistent(id)` that of a persistent id. A malformed
    pickle raises ValueError, TypeError, LookupError or AttributeError.
    """
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    instructions: Iterator[tuple[pickletools.OpcodeInfo, Any, Any]] = pickletools.genops(stream)
    for opcode_count, (opcode, argument, _) in enumerate(instructions):
        if opcode_count > MAX_OPCODES:
            raise ValueError(f"its pickle exceeds the limit of {MAX_OPCODES:,} opcodes")
        items: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            items, stack = stack, outer_stacks.pop()
        match opcode.name:
            case "PROTO" | "FRAME" | "POP_MARK" | "ADDITEMS" | "STOP":
                pass
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[_check_memo_index(argument)] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "POP" | "BUILD":
                stack.pop()
            case "TUPLE":
                stack.append(tuple(items))
            case "EMPTY_LIST" | "LIST":
                stack.append(items)
            case "EMPTY_DICT" | "DICT":
                stack.append(_set_items({}, items))
            case "EMPTY_SET" | "FROZENSET":
                stack.append(Placeholder())
            case "APPEND" | "APPENDS":
                items = [stack.pop()] if opcode.name == "APPEND" else items
                if isinstance(stack[-1], list):
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = _pop_items(stack, 2) if opcode.name == "SETITEM" else items
                if isinstance(stack[-1], dict):
                    _set_items(stack[-1], items)
            case "GLOBAL":
                stack.append(_make_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_make_global(*_pop_items(stack, 2)))
            case "REDUCE":
                function, arguments = _pop_items(stack, 2)
                if not isinstance(function, Global):
                    stack.append(Placeholder())
                elif function.name in _MAPPING_TYPES:
                    stack.append(_make_mapping(arguments))
                else:
                    stack.append(reduce(function.name, arguments))
            case "NEWOBJ" | "NEWOBJ_EX" | "OBJ" | "INST":
                _pop_items(stack, {"NEWOBJ": 2, "NEWOBJ_EX": 3}.get(opcode.name, 0))
                stack.append(Placeholder())
            case "BINPERSID":
                stack.append(load_persistent(stack.pop()))
            case name if name in _TUPLE_LENGTHS:
                stack.append(tuple(_pop_items(stack, _TUPLE_LENGTHS[name])))
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name if name.endswith(_LITERAL_SUFFIXES) or name in _BYTES_OPCODES:
                stack.append(argument)
            case name:
                raise ValueError(f"its pickle has the unsupported opcode {name}")
    return stack.pop()


def _pop_items(stack: list[Any], item_count: int) -> list[Any]:
    return [stack.pop() for _ in range(item_count)][::-1]


def _check_memo_index(index: int) -> int:
    if not 0 <= index < 2**32:
        raise ValueError("its pickle has a memo index out of range")
    return index


def _make_global(module: str, name: str) -> Global:
    return Global(".".join((module[:_MAX_NAME_LENGTH], name[:_MAX_NAME_LENGTH])))


def _make_mapping(arguments: tuple[Any, ...]) -> dict[Any, Any]:
    """Python 2 pickles an OrderedDict as a call on a list of pairs. The list is consumed, to keep the time linear."""
    pairs = arguments[0] if arguments and isinstance(arguments[0], list) else []
    mapping = _set_items({}, [part for key, value in pairs for part in (key, value)])
    pairs.clear()
    return mapping


def _set_items(mapping: dict[Any, Any], items: list[Any]) -> dict[Any, Any]:
    """`items` alternates keys and values. Keys that are not short strings or integers are dropped, unhashed."""
    for key, value in zip(items[::2], items[1::2], strict=True):
        if (isinstance(key, str) and len(key) <= _MAX_NAME_LENGTH) or (isinstance(key, int) and key.bit_length() < 64):
            mapping[key] = value
    return mapping
