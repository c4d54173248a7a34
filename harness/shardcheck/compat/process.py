"""Process-wide torch settings for a rank."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.utils._python_dispatch import _disable_current_modes


def make_repeatable() -> None:
    torch.set_num_threads(1)
    # This also fills `torch.empty` with NaN, which exposes tensors that are never initialised.
    # The public setter would import the whole compiler first.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    # Importing torch's own test classes makes the public setter raise.
    torch._C._set_cudnn_benchmark(False)
    # Compiled kernels differ with the graph around them, and hide modules from the recorder.
    torch.compiler.set_stance("force_eager")


def real_tensors() -> AbstractContextManager[object]:
    """Step outside any fake-tensor mode."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
