"""Questions about the autograd graph and engine that only private APIs can answer."""

import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from shardcheck.patching.user_code import stack


def constant_factors(loss: Tensor) -> Iterator[float]:
    """The constants that `loss` was last multiplied by, the most recent first."""
    node: Any = loss.grad_fn
    while node is not None and node.name().startswith(("DivBackward", "MulBackward")):
        (operand, _), *others = node.next_functions
        # Unpacking a checkpointed tensor would start a recomputation.
        is_packed = getattr(getattr(node, "_raw_saved_other", None), "unpack_hook", None)
        if is_packed or any(other is not None for other, _ in others):
            return
        constant = node._saved_other
        if isinstance(constant, Tensor) and constant.numel() != 1:
            return
        with torch._C._DisableTorchDispatch():  # A mode would turn a wrapped number into a float.
            value = float(constant)
        yield 1 / value if node.name().startswith("Div") and value else value
        node = operand


def in_reentrant_checkpoint() -> bool:
    code = CheckpointFunction.forward.__code__
    return any(frame.f_code is code for frame in stack())


def leaves_of_failed_backward(error: BaseException) -> Iterator[Tensor]:
    """The leaf tensors in the graph of the `Tensor.backward` call that raised `error`."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    code = Tensor.backward.__code__
    nodes = [frame.f_locals["self"].grad_fn for frame in frames if frame.f_code is code]
    seen = {None, *nodes}
    for node in filter(None, nodes):  # Breadth-first: `nodes` grows during the loop.
        if hasattr(node, "variable"):
            yield node.variable
        found = [each for each in dict(node.next_functions) if each not in seen]
        seen.update(found)
        nodes += found


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running. It switches forward-mode AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_split_backward() -> bool:
    """Whether a zero-bubble pipeline is running half of a backward, through `autograd.grad`."""
    halves = ("stage_backward_input", "stage_backward_weight")
    return any(frame.f_code.co_name in halves for frame in stack())


def in_checkpoint() -> bool:
    """Whether the module forward that is running is under activation checkpointing."""
    if in_backward() or (not torch.is_grad_enabled() and in_reentrant_checkpoint()):
        return True
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == CheckpointFunction.__module__


def next_node_number() -> int:
    """The sequence number of the next autograd node. Forward numbers nodes as it creates them."""
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
