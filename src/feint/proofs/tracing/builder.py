"""Builds a graph from tensors whose entries are named.

Every entry of every node has a number, from 1 up. A tensor is then known by the numbers of its entries, so that
reshaping, slicing and joining need no rules: they are done to the numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.proofs.bends import Bend, Relu
from feint.proofs.graph import Node
from feint.proofs.linear import Affine, Gather, Larger, Scale, Sum

_FAR = 1e3


class NoRule(Exception):
    """Says what the model does, in words that follow "it"."""


@dataclass(frozen=True)
class Traced:
    """A tensor that depends on the input."""

    names: Tensor
    """The number of each entry, or 0 for a constant. They are float64, which every operation can move."""
    values: Tensor
    """Where the name is 0, the constant."""

    def moved(self, move: Callable[[Tensor], Tensor]) -> Traced:
        return Traced(move(self.names), move(self.values))


Operand = Traced | Tensor | float


@dataclass(frozen=True)
class Flat:
    """A node, with arithmetic that adds further nodes."""

    builder: Builder
    at: int

    @property
    def size(self) -> int:
        return self.builder.nodes[self.at].size

    def apply(self, rule: Affine | Bend, *others: Flat, size: int | None = None) -> Flat:
        return self.builder.add(Node(rule, (self.at, *(other.at for other in others)), size or self.size))

    def __add__(self, other: Term) -> Flat:
        if isinstance(other, Flat):
            return self.apply(Sum(), other)
        return self if _is(other, 0) else self.apply(Scale(bias=self.constant(other)))

    def __mul__(self, other: Term) -> Flat:
        if isinstance(other, Flat):
            raise NoRule("multiplies two values that depend on the input")
        return self if _is(other, 1) else self.apply(Scale(self.constant(other)))

    def __neg__(self) -> Flat:
        return self * -1

    def __sub__(self, other: Term) -> Flat:
        return self + -other

    def __rsub__(self, other: Term) -> Flat:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def relu(self) -> Flat:
        return self.apply(Relu())

    def maximum(self, other: Term) -> Flat:
        if isinstance(other, Flat):
            return self.apply(Larger(), (other - self).relu(), other)
        limit = torch.as_tensor(other, dtype=torch.float64)
        if (limit == -torch.inf).all():
            return self
        # The second form is exact for intervals, but a far limit would swamp the value in it.
        return self + (other - self).relu() if (limit < -_FAR).any() else (self - other).relu() + other

    def minimum(self, other: Term) -> Flat:
        return -(-self).maximum(-other)

    def constant(self, value: Tensor | float) -> Tensor:
        return self.builder.constant(value).expand(self.size)


Term = Flat | Tensor | float


class Builder:
    def __init__(self, like: Tensor) -> None:
        self.nodes: list[Node] = []
        self.dtype, self.device = like.dtype, like.device
        self._starts = [1]

    def add(self, node: Node) -> Flat:
        self.nodes.append(node)
        self._starts.append(self._starts[-1] + node.size)
        return Flat(self, len(self.nodes) - 1)

    def constant(self, value: Tensor | float) -> Tensor:
        """A copy, since the model may overwrite its own."""
        if not isinstance(value, Tensor):
            return torch.tensor(value, dtype=self.dtype, device=self.device)
        return value.to(self.device, self.dtype, copy=True)

    def names(self, flat: Flat) -> Tensor:
        return torch.arange(*self._starts[flat.at : flat.at + 2], dtype=torch.float64, device=self.device)

    def sources(self, value: Traced) -> list[int]:
        """The nodes that its entries come from."""
        names = value.names[value.names > 0] if value.names.min() == 0 else value.names
        if names.numel() == 0:
            return []
        starts = names.new_tensor(self._starts)
        first, last = (torch.bucketize(torch.stack(names.aminmax()), starts, right=True) - 1).tolist()
        return (
            [first] if first == last else (torch.bucketize(names.flatten(), starts, right=True) - 1).unique().tolist()
        )

    def places(self, value: Traced) -> Tensor | None:
        """If it holds each entry of one node exactly once, where in the node each of its entries is."""
        sources = self.sources(value)
        if len(sources) != 1 or value.names.numel() != self.nodes[sources[0]].size or value.names.min() == 0:
            return None
        places = value.names.flatten().long() - self._starts[sources[0]]
        return places if torch.zeros_like(places).index_fill_(0, places, 1).all() else None

    def flat(self, value: Traced) -> Flat:
        """A node that holds its entries in their order."""
        sources, names = self.sources(value) or [0], value.names.flatten()
        if len(sources) == 1 and torch.equal(names, self.names(whole := Flat(self, sources[0]))):
            return whole
        known = torch.cat([self.names(Flat(self, at)) for at in sources])
        index = torch.searchsorted(known, names.contiguous()).masked_fill_(names == 0, len(known))
        bias = self.constant(value.values.flatten()).where(names == 0, 0) if (names == 0).any() else None
        rule = Gather(index, [self.nodes[at].size for at in sources], bias=bias)
        return self.add(Node(rule, tuple(sources), len(names)))

    def entrywise(self, function: Callable[..., Term], *operands: Operand) -> Tensor:
        """The names of `function` of broadcast operands. It keeps the order in which the first has its entries."""
        tensors = [item.names if isinstance(item, Traced) else item for item in operands]
        shape = torch.broadcast_tensors(*(item for item in tensors if isinstance(item, Tensor)))[0].shape
        first = next(item for item in operands if isinstance(item, Traced))
        places = self.places(first.moved(lambda tensor: tensor.expand(shape)))
        order = slice(None) if places is None else inverse(places)

        def arranged(tensor: Tensor) -> Tensor:
            return tensor.expand(shape).flatten()[order]

        def term(item: Operand) -> Term:
            if isinstance(item, Traced):
                return self.flat(item.moved(arranged))
            return arranged(self.constant(item)) if isinstance(item, Tensor) else float(item)

        result = function(*map(term, operands))
        assert isinstance(result, Flat)
        return (self.names(result) if places is None else self.names(result)[places]).view(shape)

    def needed_by(self, output: int) -> list[int]:
        needed = {0, output}
        for at in range(output, 0, -1):
            if at in needed:
                needed.update(self.nodes[at].inputs)
        return sorted(needed)

    def only(self, needed: list[int]) -> tuple[Node, ...]:
        new = {at: place for place, at in enumerate(needed)}
        return tuple(replace(self.nodes[at], inputs=tuple(new[i] for i in self.nodes[at].inputs)) for at in needed)


def inverse(permutation: Tensor) -> Tensor:
    return torch.empty_like(permutation).scatter_(0, permutation, torch.arange(len(permutation)).to(permutation))


def _is(value: Tensor | float, number: float) -> bool:
    return not isinstance(value, Tensor) and value == number
