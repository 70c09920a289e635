"""Methods that put a layer into the user's module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.errors import InputError, brief
from feint.training.batch import Batch
from feint.training.method import Inner, Method, Stage
from feint.training.methods.anatomy import Anatomy, hooked
from feint.training.methods.committee import members_of
from feint.training.methods.layers import Binarise, Bottleneck, Codebook, Quantise
from feint.training.methods.settings import check_flags


@dataclass(eq=False)
class _Inserted(Method, ABC):
    """`build` changes the module in place: `layer` becomes a `Sequential` of itself and the new one."""

    stage = Stage.DATA
    kind: ClassVar[type[nn.Module]]

    layer: str | None = None

    @abstractmethod
    def make(self, shape: torch.Size) -> nn.Module:
        """The new layer, for one sample's activations of this shape."""

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        if self.layer is not None or not self._present(net):
            for member in members_of(net):
                self._insert(member, x)
        return net

    def transform(self, batch: Batch) -> Batch:
        if not self._present(batch.net):
            raise InputError(f"{type(self).__name__} needs its layer. Insert it with net = method.build(net, x).")
        return batch

    def _present(self, net: nn.Module) -> bool:
        return any(isinstance(module, self.kind) for module in net.modules())

    def _insert(self, net: nn.Module, x: Tensor) -> None:
        study = partial(Anatomy, net, lambda: net(x.clone()))
        visit = study().layer(self.layer)
        new = self.make(visit.output.shape[1:]).to(visit.output.device, visit.output.dtype)
        net.set_submodule(visit.name, nn.Sequential(visit.module, new).train(visit.module.training))
        try:
            study()
        except Exception as error:  # the model may read the layer's attributes, or pass it several arguments
            net.set_submodule(visit.name, visit.module)
            raise InputError(
                f"The model fails with a layer after {visit.name!r} ({brief(error)}). Name another."
            ) from None


@dataclass(eq=False)
class Binarised(_Inserted):
    """Insert `Binarise` after `layer`: by default the first block. Attacks go straight through it."""

    paper = "after van den Oord et al. 2017"
    kind = Binarise

    def make(self, shape: torch.Size) -> nn.Module:
        return Binarise(shape[0])


@dataclass(eq=False)
class VectorQuantised(_Inserted):
    """Insert `Quantise` after `layer`: by default the first block. Attacks go straight through it.

    The loss pulls the codes to the activations, and by `commitment` the activations to the codes, with the figure
    of van den Oord et al. 2017. They quantise all channels as one; `width` defaults to at most 8.
    """

    paper = "van den Oord et al. 2017"
    kind = Quantise

    codes: int = 32
    width: int | None = None
    commitment: float = 0.25

    def __post_init__(self) -> None:
        self.require("codes", 2, whole=True)
        self.require("commitment")
        if self.width is not None:
            self.require("width", 1, whole=True)

    def make(self, shape: torch.Size) -> nn.Module:
        return Quantise(shape[0], self.codes, self.width)

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        passes: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def keep(codebook: nn.Module, inputs: tuple[Tensor], codes: Tensor) -> None:
            if codes.requires_grad:
                passes[codebook] = inputs[0].to(codes.dtype), codes

        # Only the last pass counts: a method may have spent an earlier one on a gradient of its own.
        with hooked((module for module in batch.net.modules() if isinstance(module, Codebook)), keep):
            loss = inner(batch)
        for z, codes in passes.values():
            pull = functional.mse_loss(codes, z.detach()) + self.commitment * functional.mse_loss(z, codes.detach())
            loss = loss + pull / len(passes)
        return loss


@dataclass(eq=False)
class FilterEncoding(_Inserted):
    """Insert a `Bottleneck` from n to log2 n channels after `layer`: by default the first block.

    A proposal from the notes of a team in the NIPS 2018 Adversarial Vision Challenge. It goes back to n channels,
    so that the next layer fits. `gated` adds a learned map of where each filter passes.
    """

    paper = "a NIPS 2018 challenge proposal"
    kind = Bottleneck

    gated: bool = False

    def __post_init__(self) -> None:
        check_flags(self, "gated")

    def make(self, shape: torch.Size) -> nn.Module:
        return Bottleneck(shape, self.gated)
