"""Sees the activations that tensor-parallel layers declare to be replicated, without checking."""

import sys
from typing import Any

import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from shardcheck.data.finding import Location
from shardcheck.data.forward import DeclaredReplicated, TensorParallel
from shardcheck.parallel.parameters import local_part
from shardcheck.patching import Function, caller, patch
from shardcheck.patching.user_code import current_user_line, module_of
from shardcheck.record.arrays import as_array, digest, sample
from shardcheck.record.autograd import in_backward
from shardcheck.record.probes.probe import Probe
from shardcheck.record.randomness import random_digest
from shardcheck.record.trees import tensors_in

# FSDP and DDP wrap weights in DTensors, and context parallelism wraps the inputs of attention.
_OTHER_CALLERS = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel._data_parallel_utils",
    "torch.distributed.tensor.experimental",
)
# A sampler that is wrong shows at once. The limit keeps the trace of a long run small.
_MOST_DECLARATIONS = 2000


class DeclaredProbe(Probe):
    """Sends a digest of each such activation, for the judge to compare between the ranks."""

    def set_up(self) -> None:
        self._step, self._declarations = 1, 0
        self._stack: list[nn.Module] = []
        self._inputs: object = None
        self._called_at: Location | None = None
        self._first_random_state = 0
        self._drawn_in: str | None = None
        # Whether the pass began by declaring a shard. None until it has declared anything.
        self._is_split: bool | None = None
        patch(DTensor, "from_local", self._from_local)

    def enter(self, module: nn.Module, inputs: object) -> None:
        if self._stack:
            self._note_draws()
        else:
            self._inputs, self._called_at = inputs, current_user_line()
            self._first_random_state, self._drawn_in = random_digest(), None
            self._is_split = None
        self._stack.append(module)

    def leave(self, module: nn.Module, output: object) -> None:
        self._note_draws()
        self._stack.pop()
        if not self._stack:
            self._inputs = None

    def after_step(self) -> None:
        self._step += 1

    def _note_draws(self) -> None:
        is_open = self._step == 1 or 0 < self._declarations < _MOST_DECLARATIONS
        if is_open and self._drawn_in is None and random_digest() != self._first_random_state:
            self._drawn_in = self._path

    def _from_local(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        if not self._stack or in_backward() or made.device_mesh.size() == 1:
            return made
        if made.is_meta or is_fake(made):
            return made
        if not module_of(caller(sys._getframe())).startswith(_OTHER_CALLERS):
            with self.own_code(), _disable_current_modes():
                self.emit_once(TensorParallel())
                self._declare(made)
        return made

    def _declare(self, made: DTensor) -> None:
        if self._is_split is None:
            self._is_split = any(each.is_shard() for each in made.placements)
        mesh = made.device_mesh
        for dim, placement in enumerate(made.placements):
            if placement.is_replicate() and self._declarations < _MOST_DECLARATIONS:
                self._note_draws()
                self._declarations += 1
                fact = DeclaredReplicated(
                    ranks=tuple(dist.get_process_group_ranks(mesh.get_group(dim))),
                    step=self._step,
                    module=self._path,
                    # NumPy would pin the storage, which FSDP must be able to free.
                    value=sample(as_array(local_part(made).clone())),
                    location=current_user_line(),
                    called_at=self._called_at,
                    batch=None if self._is_split else self._batch(),
                    random_state=None if self._drawn_in is None else random_digest(),
                    drawn_in=self._drawn_in,
                )
                self.emit(fact)

    def _batch(self) -> int:
        checksum = 0
        for tensor in tensors_in(self._inputs):
            if not tensor.is_nested:
                checksum = digest(as_array(local_part(tensor)), checksum)
        return checksum

    @property
    def _path(self) -> str:
        return self.inventory.paths.get(self._stack[-1], "")
