"""The global random streams of torch, NumPy and Python."""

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
    numpy: Any
    python: Any

    @classmethod
    def capture(cls) -> "RandomState":
        return cls(torch_random_state(), np.random.get_state(), random.getstate())

    def restore(self) -> None:
        with real_tensors():
            for generator, state in zip(_generators(), self.torch, strict=True):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        np.random.set_state(self.numpy)
        random.setstate(self.python)


def torch_random_state() -> tuple[bytes, ...]:
    with real_tensors():
        return tuple(generator.get_state().numpy().tobytes() for generator in _generators())


def _generators() -> list[torch.Generator]:
    index = device().index
    on_gpu = [] if index is None else [torch.cuda.default_generators[index]]
    return [torch.default_generator, *on_gpu]


def random_digest() -> int:
    return zlib.crc32(b"".join(torch_random_state()))


def real_tensors() -> AbstractContextManager[object]:
    """Step outside any fake-tensor mode."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
