"""Watches a loop on fake tensors, and works out what each block of memory is for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardcheck.data.memory import Memory, Part
from shardcheck.options import Workload
from shardcheck.parallel.parameters import local_part
from shardcheck.plan.describe import collective_kind
from shardcheck.plan.fake.storage import Block, Storages
from shardcheck.plan.ledger import Ledger, Position
from shardcheck.record.autograd import in_backward, in_checkpoint
from shardcheck.record.inventory import Inventory
from shardcheck.record.probes.checkpointing import CheckpointDetector
from shardcheck.record.trees import tensors_in


@dataclass
class _Logits:
    """Blocks this wide are the logits' copies and gradients, between these entries."""

    width: int
    step: int
    start: int
    end: int | None = None


class Accountant:
    def __init__(self) -> None:
        self.position = Position()
        self.storages = Storages(self._enter)
        self.collectives: list[tuple[int, str, int]] = []
        """The step, the operation and its bytes."""
        self.optimizer_steps = 0
        self.checkpointing = CheckpointDetector()
        self._ledger = Ledger()
        self._inventory: Inventory | None = None
        self._offloaded: set[str] = set()
        self._gathered: list[Block] = []
        self._logits: list[_Logits] = []

    def loaded(self, model: nn.Module) -> int:
        """Returns the bytes of the model that hold data."""
        blocks = set(self._blocks([*model.parameters(), *model.buffers()]))
        for block in blocks:
            block.foreign = False  # Loaded weights are often made in other threads.
        # What came and went while the model was built, such as a weight before it is tied.
        self._ledger.on_host |= self._released_loads()
        self.position.phase = "wrap"
        return sum(block.size for block in blocks)

    def wrapped(self, inventory: Inventory, whole_on_device: bool) -> None:
        if not whole_on_device:
            self._ledger.on_host |= self._released_loads()
        self._inventory = inventory
        self._offloaded = {name for name, unit in inventory.owners.items() if unit.settings.offload}
        self.position.follow(inventory.paths)
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)

    def transferred(self, operation: str, whole: list[Tensor]) -> None:
        self.collectives.append((self.position.step, operation, sum(each.nbytes for each in whole)))
        if collective_kind(operation) in ("all-gather", "reduce-scatter"):
            self._gathered += self._blocks(whole)

    def highest_bytes(self) -> int:
        return max((moment.total for moment in self._ledger.timeline()), default=0)

    def memory(self, workload: Workload) -> Memory:
        ledger = self._ledger
        self._assign_parameters()
        ledger.assign(self._gathered, "gathered")
        ledger.assign(self._tied_gradients(), "gathered")
        ledger.assign(self._logit_blocks(), "logits")
        if self._offloaded and self._inventory and self._offloaded == set(self._inventory.owners):
            ledger.on_host.update(ledger.born("optimizer"))
        timeline = ledger.timeline()
        loading, running = (
            max(
                (each for each in timeline if bool(each.step) == in_steps),
                key=lambda each: each.total,
            )
            for in_steps in (False, True)
        )
        host_bytes = sum(block.size for block in ledger.on_host)
        return Memory(workload, loading, running, tuple(timeline), host_bytes)

    def _enter(self, block: Block, change: int) -> None:
        self._ledger.enter(block, change, self.position.place())

    def _released_loads(self) -> set[Block]:
        return {block for block in self._ledger.born("load") if not block.size}

    def _tied_gradients(self) -> list[Block]:
        """Each use of a tied weight gives a whole gradient; only their sum reaches FSDP."""
        assert self._inventory is not None
        parameters = self._inventory.parameters.values()
        shapes = {each.shape for each in parameters if len(each.slots) > 1}
        return [block for block in self._ledger.born("backward") if block.shape in shapes]

    def _assign_parameters(self) -> None:
        assert self._inventory is not None
        for name, parameter in self._inventory.parameters.items():
            self._assign(parameter.weight(), "parameters", name in self._offloaded)
            self._assign(parameter.gradient(), "gradients", name in self._offloaded)

    def _assign(self, tensors: object, part: Part, on_host: bool) -> None:
        blocks = list(self._blocks(tensors_in(tensors)))
        self._ledger.assign(blocks, part)
        if on_host:
            self._ledger.on_host.update(blocks)

    def _before_update(self, *_: object) -> None:
        self._assign_parameters()
        self.position.phase = "optimizer"

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        self.position.phase = "forward"
        self.optimizer_steps += 1
        for parameter, state in optimizer.state.items():
            on_host = not self._ledger.on_host.isdisjoint(self._blocks(tensors_in(parameter)))
            self._assign(state, "optimizer", on_host)

    def _before_forward(self, module: nn.Module, _inputs: object) -> None:
        assert self._inventory is not None
        is_training = torch.is_grad_enabled() or in_checkpoint()
        if is_training and module in self._inventory.paths:
            self.checkpointing.see(self._inventory.paths[module], module)

    def _after_forward(self, module: nn.Module, _inputs: object, output: Any) -> None:
        # Unless they are the shards themselves, its parameters are now the gathered ones.
        self._gathered += self._blocks(module.parameters(recurse=False))
        logits = getattr(output, "logits", None if self.position.depth else output)
        if type(logits) is Tensor and logits.ndim > 1 and not in_backward():
            start = self._ledger.births[self.storages.block(logits)]
            found = _Logits(logits.shape[-1], self.position.step, start)
            self._logits.append(found)
            if logits.requires_grad:
                logits.register_hook(lambda _: setattr(found, "end", len(self._ledger.entries)))

    def _logit_blocks(self) -> Iterator[Block]:
        for logits in self._logits:
            for block, _, place in self._ledger.entries[logits.start : logits.end]:
                is_new = self._ledger.births[block] >= logits.start and not block.resized
                is_in_pass = place.step == logits.step and place.phase != "optimizer"
                if is_new and is_in_pass and block.shape[-1:] == (logits.width,):
                    yield block

    def _blocks(self, tensors: Iterable[Tensor]) -> Iterator[Block]:
        for tensor in tensors:
            if not (local := local_part(tensor)).is_meta:
                yield self.storages.block(local)
