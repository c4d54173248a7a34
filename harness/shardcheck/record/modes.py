"""Keeps our dispatch modes beneath the program's, where no `with` of its own can pop them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def put_lowest(kind: type, mode: TorchDispatchMode | None) -> None:
    """Takes any mode of this kind off the stack, and puts `mode` at its bottom."""
    if torch.is_inference_mode_enabled():
        return  # On leaving, it restores the dispatch keys, which would no longer fit the stack.
    count = torch._C._len_torch_dispatch_stack()
    # Held first: torch 2.8 frees a mode that only the stack refers to, and then returns it.
    stack = [torch._C._get_dispatch_stack_at(index) for index in range(count)]
    for _ in stack:
        torch._C._pop_torch_dispatch_stack(None)
    others = [each for each in stack if not isinstance(each, kind)]
    for each in [mode, *others] if mode else others:
        torch._C._push_on_torch_dispatch_stack(each)
