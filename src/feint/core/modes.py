"""The modes that a model is measured in, and its own modes back afterwards."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from feint.core.process_lock import lock_process_state


@contextmanager
def evaluating(net: Callable[..., Any]) -> Iterator[None]:
    """Evaluation mode for a module, or for each module that a function turns out to call."""
    with ExitStack() as restore:

        def switch(root: nn.Module) -> None:
            modes = [(module, module.training) for module in root.modules()]
            if any(training for _, training in modes):
                restore.callback(_set_modes, modes)
                _set_modes([(module, False) for module, _ in modes])

        _visit_modules(net, switch, restore)
        yield


@contextmanager
def differentiable(net: Callable[..., Any], device: torch.device) -> Iterator[None]:
    """Turn off what stands between a model and its gradients, or hides its operations."""
    with lock_process_state(), ExitStack() as restore:
        if "torch._dynamo" in sys.modules:  # nothing is compiled without it, and it is slow to import
            restore.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cuda":
            restore.enter_context(torch.cuda.device(device))
            # The default kernels for some gradients add in no fixed order, and tuning goes by the clock.
            _set_cudnn_flag(restore, "deterministic", True)
            _set_cudnn_flag(restore, "benchmark", False)

            def disable_cudnn_for_rnn(root: nn.Module) -> None:
                # cuDNN has no backward pass for a recurrent layer in evaluation mode.
                if torch.backends.cudnn.enabled and any(isinstance(module, nn.RNNBase) for module in root.modules()):
                    _set_cudnn_flag(restore, "enabled", False)

            _visit_modules(net, disable_cudnn_for_rnn, restore)
        yield


def _visit_modules(net: Callable[..., Any], visit: Callable[[nn.Module], None], restore: ExitStack) -> None:
    """Call `visit` on a module now or, until `restore` closes, before each module that this thread calls."""
    thread_id, owner = threading.get_ident(), getattr(net, "__self__", net)

    def visit_in_this_thread(module: nn.Module, inputs: object) -> None:
        if threading.get_ident() == thread_id:
            visit(module)

    if isinstance(owner, nn.Module):
        visit(owner)
    else:
        restore.enter_context(register_module_forward_pre_hook(visit_in_this_thread))


def _set_cudnn_flag(restore: ExitStack, name: str, value: bool) -> None:
    # `cudnn.flags` resets every other flag, and raises if convolutions and recurrent layers differ in TF32.
    restore.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
    setattr(torch.backends.cudnn, name, value)


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:
        # A class may do more in `train` than set the flag, while an exported module refuses the call.
        if module.training != training and type(module).train is not nn.Module.train:
            module.train(training)
        module.training = training
