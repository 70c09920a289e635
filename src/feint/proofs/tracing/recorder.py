"""Watches one pass at the level of PyTorch's kernels, below hooks and custom gradients.

Each block of memory that depends on the input has a shadow with the names of its entries, so views and
operations in place mean here exactly what they mean to the model. What could steer Python is refused.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from feint.io.onnx.graph import Step
from feint.proofs.graph import Graph, Node, Unsupported
from feint.proofs.layout import Maps
from feint.proofs.tracing.builder import Builder, NoRule, Traced
from feint.proofs.tracing.entrywise import ENTRYWISE
from feint.proofs.tracing.exits import READS, Exits, overlap
from feint.proofs.tracing.layers import LAYERS, MOVES, Call
from feint.twin.tape import name_of, tensors_in

_BLANKS = {
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"),
}
"""These read the shape of a tensor, and none of its entries."""
_HEADS = {"softmax", "log_softmax"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FINE = (torch.float32, torch.float64)
REMEDY = "Randomized smoothing certifies any model: give sigma, such as --sigma 0.25."


def trace(
    forward: Callable[[Tensor], Tensor], x: Tensor, *, root: object = None, scores: bool = False, remedy: str = REMEDY
) -> Graph:
    """The graph of `forward` for inputs like the first of `x`, or an `Unsupported` that names the obstacle.

    It holds copies of the weights, through which gradients reach the originals: trace again after each update.
    If only the order of the `scores` matters, a last softmax is left out. Layers are named as `root` names them.
    """
    x = x[:1].detach().to(torch.promote_types(x.dtype, torch.float32), copy=True)
    recorder = _Recorder(x, forward if root is None else root)
    with Exits(recorder), recorder:
        output = forward(x)
    try:
        return recorder.graph(output, scores)
    except NoRule as obstacle:
        raise Unsupported(f"The model cannot be certified by bounds: {obstacle}. {remedy}") from None


class _Recorder(TorchDispatchMode):
    def __init__(self, x: Tensor, root: object) -> None:
        super().__init__()
        self._builder, self._root, self._precision = Builder(x), root, torch.finfo(x.dtype).eps
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}
        self._unknown: dict[int, str] = {}
        """Nodes with no rule. They matter only if the output depends on them."""
        self._heads: dict[int, Traced] = {}
        self._refusal: str | None = None
        self._differentiable = torch.is_grad_enabled()
        self.busy = False
        source = self._builder.add(Node(None, (), x.numel()))
        self._maps = Maps(x.shape)
        self._write(x, self._maps.unfold(self._builder.names(source)))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler, which takes seconds

    def graph(self, output: Tensor, scores: bool) -> Graph:
        builder, value = self._builder, self._read(output)
        if self._refusal is not None:
            raise NoRule(self._refusal)
        if not isinstance(value, Traced):
            raise NoRule("no operation of PyTorch leads from its input to its output")
        last = builder.flat(value).at
        if softmax := scores and last in self._heads:
            last = builder.flat(self._heads[last]).at
        needed = builder.needed_by(last)
        if obstacles := [self._unknown[at] for at in needed if at in self._unknown]:
            raise NoRule(obstacles[0])
        return Graph(builder.only(needed), self._maps, builder.dtype, self._precision, softmax)

    def refuse(self, what: str) -> None:
        # Raising here would not do: the model might catch it, and take another path.
        self._refusal = self._refusal or next(iter(self._unknown.values()), None) or f"{self._place()} {what}"

    def follows(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and _block(tensor) in self._shadows

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func).strip("_") if func.namespace == "aten" else str(func)
        if self.busy:
            return func(*args, **kwargs)
        has_rule = name in LAYERS and func is not torch.ops.aten.max.other  # that one is `maximum` by another name
        if not has_rule and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:  # in inference mode, operations such as `linear` arrive whole
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        self.busy = True
        try:
            return self._watch(func, name, args, kwargs)
        finally:
            self.busy = False

    def _watch(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {parameter.name: value for parameter, value in zip(func._schema.arguments, args, strict=False)} | kwargs
        followed = any(map(self.follows, tensors_in(given)))
        if overlap(tensors_in(given), (owner for _, owner in self._shadows.values())):
            self.refuse("reads memory that has left PyTorch")
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            self.refuse(f"is random ({name})")
        if (
            not followed
            or name in _BLANKS
            or func.is_view
            or name == "unsafe_view"
            or torch.Tag.inplace_view in func.tags
        ):
            return func(*args, **kwargs)
        with self._with_gradients():
            arguments = [given.get(p.name, p.default_value) for p in func._schema.arguments if not p.is_out]
            arguments = tree_map_only(Tensor, lambda tensor: self._read(tensor, func._schema.is_mutable), arguments)
        output = func(*args, **kwargs)
        with self._with_gradients():
            self._record(func, name, arguments, list(tensors_in(output)))
        return output

    @contextmanager
    def _with_gradients(self) -> Iterator[None]:
        """Kernels run below autograd, but the graph's copies of the weights must lead back to them."""
        keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with (
            excluded(keys.AutogradFunctionality, not self._differentiable),
            excluded(keys.ADInplaceOrView, not self._differentiable),
            torch.set_grad_enabled(self._differentiable),
        ):
            yield

    def _record(self, func: Any, name: str, arguments: list[Any], results: list[Tensor]) -> None:
        traced = [item for part in arguments for item in (part if isinstance(part, list | tuple) else [part])]
        traced = [item for item in traced if isinstance(item, Traced)]
        if not traced or name == "zero" or (name == "fill" and not isinstance(arguments[1], Traced)):
            for result in filter(self.follows, results):
                self._write(result, None)
            return
        if not results:
            self.refuse(READS)
            return
        obstacle = f"uses the operation {name}"
        try:
            if name in ENTRYWISE or name in LAYERS or name in MOVES:
                self._write(results[0], self._names(func, name, arguments, results[0]))
                results = results[1:]
        except Exception as error:  # no rule fits these arguments
            obstacle = f"{error} ({name})" if isinstance(error, NoRule) else f"uses {name} in a way that has no rule"
        if results and (func._schema.is_mutable or torch.Tag.dynamic_output_shape in func.tags):
            self.refuse(obstacle)
        sources = tuple({at for item in traced for at in self._builder.sources(item)}) if results else ()
        for result in results:
            flat = self._builder.add(Node(None, sources, result.numel()))
            self._write(result, self._builder.names(flat).view(result.shape))
            # The other results of a known layer are positions or statistics, and seldom used.
            self._unknown[flat.at] = f"{self._place()} {obstacle}"
            if name in _HEADS and result.numel() == result.shape[arguments[1]] and result.dtype in _FINE:
                self._heads[flat.at] = arguments[0]

    def _names(self, func: Any, name: str, arguments: list[Any], result: Tensor) -> Tensor:
        if result.dtype not in _FINE:
            kind = str(result.dtype).removeprefix("torch.")
            raise NoRule(f"works in {kind}, where bounds need float32 or float64")
        self._precision = max(self._precision, torch.finfo(result.dtype).eps)
        if name in ("clone", "to_copy", "copy"):
            return _names_of(arguments[name == "copy"]).to(self._builder.device)
        if name in MOVES:
            source, *options = arguments
            if name == "constant_pad_nd":
                options[1] = 0
            named = zip(func._schema.arguments[1:], options, strict=False)
            source = [*map(_names_of, source)] if isinstance(source, list | tuple) else _names_of(source)
            return func.overloadpacket(source, **{parameter.name: option for parameter, option in named})
        if name in LAYERS:
            return LAYERS[name](Call(self._builder, func, result.shape), *arguments)
        if any(isinstance(argument, str) for argument in arguments):
            raise NoRule("rounds")
        present = [at for at, argument in enumerate(arguments) if argument is not None]

        def function(*terms: Any) -> Any:
            return ENTRYWISE[name](*map(dict(zip(present, terms, strict=True)).get, range(len(arguments))))

        return self._builder.entrywise(function, *(arguments[at] for at in present))

    def _read(self, tensor: Tensor, copy: bool = False) -> Traced | Tensor:
        values = tensor.clone() if copy else tensor
        if not self.follows(tensor) or tensor.numel() == 0:
            return values
        shadow, owner = self._shadows[_block(tensor)]
        if owner.dtype != tensor.dtype or tensor.is_neg():
            self.refuse("reads memory as another type")
            return values
        names = shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).clone()
        return Traced(names, values) if names.max() > 0 else values

    def _write(self, tensor: Tensor, names: Tensor | None) -> None:
        if _block(tensor) not in self._shadows:
            if not tensor.untyped_storage().resizable():
                self.refuse("writes to memory that it shares with NumPy")
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            # The storage is kept alive, so that no other takes its place.
            owner = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._shadows[_block(tensor)] = torch.zeros(size, dtype=torch.float64, device=self._builder.device), owner
        target = self._shadows[_block(tensor)][0].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        target.zero_() if names is None else target.copy_(names)

    def _place(self) -> str:
        """The innermost layer that is running, from Python's stack."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not trace.__code__:
            owner, step = (frame.f_locals.get(name) for name in ("self", "step"))
            if isinstance(step, Step):
                return f"its node {step.outputs[0]!r} ({step.op})"
            if isinstance(owner, nn.Module):
                modules = self._root.named_modules() if isinstance(self._root, nn.Module) else ()
                name = next((name for name, module in modules if module is owner), "")
                return f"its layer {name!r} ({type(owner).__name__})" if name else type(owner).__name__
            frame = frame.f_back
        return "it"


def _block(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _names_of(operand: Traced | Tensor) -> Tensor:
    return operand.names if isinstance(operand, Traced) else torch.zeros_like(operand, dtype=torch.float64)
