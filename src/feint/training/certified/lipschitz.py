"""Training networks whose Lipschitz constant is small against their margins."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.norms import L2
from feint.core.threat import Threat
from feint.proofs.lipschitz import Lipschitz
from feint.proofs.lipschitz_norms import PowerIteration
from feint.training.batch import Batch
from feint.training.certified.layers import MaxMin, Rescaled
from feint.training.certified.live import live_graph
from feint.training.certified.proved import Proved
from feint.training.method import Method, Stage
from feint.training.methods.anatomy import WEIGHTED, Anatomy


@dataclass(eq=False)
class LMT(Proved):
    """Lipschitz margin training (Tsuzuku et al. 2018): each rival's logit rises by the most that the budget can add.

    As in the paper, power iteration estimates the constant while training. Certificates use a true bound.
    The warm-up takes the place of the paper's smaller addition for samples that are not yet right.
    """

    paper = "Tsuzuku et al. 2018"

    inflation: float = 1.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._norms = PowerIteration()

    def check(self, threat: Threat) -> None:
        if not all(type(member) is L2 for member in threat.members):
            raise InputError(f"lmt trains for a budget in L2, and not {threat}. Give --norm l2, or use ibp.")

    def leads(self, batch: Batch, threat: Threat) -> Tensor:
        graph = replace(live_graph(batch), precision=0)  # a loss needs no allowance for rounding
        scores, rates = graph(graph.flatten(batch.x)), Lipschitz(graph, self._norms).rates(batch.classes)
        return scores.gather(1, batch.classes[:, None]) - scores - max(m.radius for m in threat.members) * rates

    def state(self) -> dict[str, Tensor]:
        return {str(at): vector for at, vector in self._norms.vectors.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._norms = PowerIteration(vectors={int(at): vector for at, vector in state.items()})


@dataclass(eq=False)
class Parseval(Method):
    """Keep each hidden layer's weights orthonormal, a convolution's with a row for each filter (Cissé et al. 2017).

    After each step comes the paper's retraction, with a beta of 1/2 in place of 0.0003, which Adam would outrun.
    Weights that are too far off for it are projected. Residual sums stay as they are.
    """

    paper = "Cissé et al. 2017"
    stage = Stage.WEIGHTS

    def __post_init__(self) -> None:
        self._hidden: list[str] = []

    def transform(self, batch: Batch) -> Batch:
        if not self._hidden:
            self._hidden = _hidden_layers(Anatomy(batch.net, lambda: batch.forward(batch.x[:2])), self)
        return batch

    @torch.no_grad()
    def after_step(self, net: nn.Module) -> None:
        for layer in map(net.get_submodule, self._hidden):
            assert isinstance(layer, WEIGHTED)
            if layer.weight.requires_grad:
                matrices = layer.weight.flatten(1).unflatten(0, (getattr(layer, "groups", 1), -1))
                layer.weight.copy_(_retracted(matrices).reshape(layer.weight.shape))


@dataclass(eq=False)
class GroupSort(Method):
    """Replace each `nn.ReLU` with `MaxMin` (Anil et al. 2019). The paper's networks are `lmt+groupsort+parseval`."""

    paper = "Anil et al. 2019"
    stage = Stage.DATA
    partner = "lmt"

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        for name, layer in list(net.named_modules(remove_duplicate=False)):
            if type(layer) is nn.ReLU:
                net.set_submodule(name, MaxMin())
        if not _has(net, MaxMin):
            raise InputError("The model has no nn.ReLU layer to replace. Use feint.training.MaxMin() in it.")
        return net

    def transform(self, batch: Batch) -> Batch:
        return _built(batch, MaxMin, self)


@dataclass(eq=False)
class Nonexpansive(Method):
    """Wrap each hidden layer in `Rescaled`, so that none stretches a distance (Qian and Wegman 2019).

    The last layer stays free, and sets the scale of the logits. The paper's loss is replaced with `lmt`'s.
    """

    paper = "Qian and Wegman 2019"
    stage = Stage.DATA
    partner = "lmt"

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        for name in _hidden_layers(Anatomy(net, lambda: net(x.clone())), self):
            if not isinstance(net.get_submodule(name.rpartition(".")[0]), Rescaled):
                layer = net.get_submodule(name)
                assert isinstance(layer, WEIGHTED)
                net.set_submodule(name, Rescaled(layer))
        return net

    def transform(self, batch: Batch) -> Batch:
        return _built(batch, Rescaled, self)


def _retracted(matrices: Tensor) -> Tensor:
    """Nearer to orthonormal rows, or columns if those are fewer."""
    if matrices.shape[1] > matrices.shape[2]:
        return _retracted(matrices.mT).mT
    excess = matrices @ matrices.mT - torch.eye(matrices.shape[1]).to(matrices)
    if torch.linalg.matrix_norm(excess).max() < 1:
        return matrices - excess @ matrices / 2
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    return left @ right


def _hidden_layers(anatomy: Anatomy, method: Method) -> list[str]:
    if not (names := [name for name, visit in anatomy.hidden.items() if isinstance(visit.module, WEIGHTED)]):
        raise InputError(f"{method.name} works on hidden linear layers and convolutions, and the model has none.")
    return names


def _has(net: nn.Module, kind: type[nn.Module]) -> bool:
    return any(isinstance(layer, kind) for layer in net.modules())


def _built(batch: Batch, kind: type[nn.Module], method: Method) -> Batch:
    if not _has(batch.net, kind):
        raise InputError(f"{method.name} needs {kind.__name__} layers. Put them in with net = method.build(net, x).")
    return batch
