"""The global RNG state of torch, NumPy and Python."""

import random
import zlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from shardcheck.launch.device import device


@dataclass(frozen=True)
class RandomState:
    torch: tuple[bytes, ...]
    """The states of the CPU generator and, if this rank has a GPU, of that GPU's."""
    numpy: Any
    python: Any

    @classmethod
    def capture(cls) -> "RandomState":
        return cls(_torch_random_state(), np.random.get_state(), random.getstate())

    def restore(self) -> None:
        with _real_tensors():
            for generator, state in zip(_generators(), self.torch, strict=True):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        np.random.set_state(self.numpy)
        random.setstate(self.python)


def _torch_random_state() -> tuple[bytes, ...]:
    with _real_tensors(), torch._C.DisableTorchFunction():
        return tuple(generator.get_state().numpy().tobytes() for generator in _generators())


def _generators() -> list[torch.Generator]:
    index = device().index
    on_gpu = [] if index is None else [torch.cuda.default_generators[index]]
    return [torch.default_generator, *on_gpu]


def random_digest() -> int:
    """A checksum of torch's RNG state."""
    return zlib.crc32(b"".join(_torch_random_state()))


def _real_tensors() -> AbstractContextManager[object]:
    """Suspends dispatch modes, since `FakeTensorMode` would turn an RNG state into a fake."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
