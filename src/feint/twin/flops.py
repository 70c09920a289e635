"""The cost of a forward pass, estimated from its recorded operations so that it is the same on every run."""

from feint.twin.tape import LAYERS, Call, Recording, tensors_in

_FLOPS_PER_ACTIVATION = 40
"""A CPU does about this many floating-point operations in the time that it takes to write one activation."""
_MATRIX_PRODUCTS = frozenset({"matmul", "mm", "bmm", "__matmul__"})


def estimate_flops(recording: Recording) -> int:
    """Return the floating-point operations in the forward pass of one sample, with memory traffic included.

    Work outside PyTorch is not recorded, so for an opaque model this is a lower bound.
    """
    products = sum(map(_count_products, recording.calls)) // recording.sample_count
    return 2 * products + _FLOPS_PER_ACTIVATION * recording.entries


def _count_products(call: Call) -> int:
    """Return the multiply-accumulate operations of one call."""
    operands = list(tensors_in((call.args, call.kwargs)))
    if len(operands) < 2:
        return 0
    if call.name in LAYERS:
        return call.output.numel() * operands[1].shape[1:].numel()
    if call.name in _MATRIX_PRODUCTS:
        return call.output.numel() * operands[0].shape[-1]
    if call.name == "scaled_dot_product_attention":
        return 2 * call.output.numel() * operands[1].shape[-2]
    if call.name == "multi_head_attention_forward":
        return 4 * call.output.numel() * call.output.shape[-1]
    return 0
