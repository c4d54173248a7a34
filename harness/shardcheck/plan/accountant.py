"""Records every allocation and release of a dry run, and works out what each was for.

What a block of memory holds, such as gradients or optimizer state, is often known only long after
it was allocated. So `AllocationLog` keeps every event, and the timeline is computed at the end.
"""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import optimizer as optimizer_hooks

from shardcheck.data.memory import PARTS, Memory, Moment, Part, Phase
from shardcheck.options import Workload
from shardcheck.parallel.parameters import local_part
from shardcheck.patching.user_code import is_called_from
from shardcheck.plan.describe import collective_kind
from shardcheck.plan.fake.storage import Block, Storages
from shardcheck.record import autograd
from shardcheck.record.inventory import Inventory
from shardcheck.record.probes.checkpointing import CheckpointDetector
from shardcheck.record.trees import tensors_in

_TIMELINE_STRETCHES = 240
"""The log is cut into this many stretches, each of which gives the timeline one moment."""
_PART_BY_PHASE: dict[Phase, Part] = {
    "load": "parameters",
    "wrap": "parameters",
    "forward": "activations",
    "backward": "activations",
    "optimizer": "other",
}
"""What a block is taken to hold if nothing else is known, by the phase that allocated it."""


class LoopPoint(NamedTuple):
    """Where the training loop is: the first three fields of a `Moment`."""

    step: int
    phase: Phase
    module: str | None


@dataclass
class AllocationLog:
    """Every change in the size of a block, and what is known of each block's purpose."""

    entries: list[tuple[Block, int, LoopPoint]] = field(default_factory=list)
    """The block, the bytes by which it grew or shrank, and where the loop was."""
    first_entry: dict[Block, int] = field(default_factory=dict)
    """The index in `entries` of each block's allocation."""
    parts: dict[Block, Part] = field(default_factory=dict)
    on_host: set[Block] = field(default_factory=set)
    """The blocks that a real run would keep in CPU memory, which the timeline leaves out."""

    def enter(self, block: Block, change: int, point: LoopPoint) -> None:
        self.first_entry.setdefault(block, len(self.entries))
        self.entries.append((block, change, point))

    def allocated_in(self, phase: Phase) -> list[Block]:
        return [block for block in self.first_entry if self._phase_of(block) == phase]

    def _phase_of(self, block: Block) -> Phase:
        _, _, point = self.entries[self.first_entry[block]]
        return point.phase

    def assign(self, blocks: Iterable[Block], part: Part) -> None:
        """Says what the blocks hold. The first assignment of a block stands.

        Tensors that the backward pass packed or cast into a block get the same part.
        """
        for block in blocks:
            if block not in self.parts:
                pieces = (each for each in block.sources if self._phase_of(each) == "backward")
                self.parts[block] = part
                self.assign(pieces, part)

    def timeline(self) -> list[Moment]:
        """The highest moment of each short stretch; no stretch spans two phases."""
        held = dict.fromkeys(PARTS, 0)
        total = 0
        highest: dict[object, Moment] = {}
        for index, (block, change, point) in enumerate(self.entries):
            if part := self._part_on_device(block):
                held[part] += change
                total += change
            stretch = (index * _TIMELINE_STRETCHES // len(self.entries), point.step, point.phase)
            if stretch not in highest or total > highest[stretch].total:
                highest[stretch] = Moment(*point, dict(held))
        return list(highest.values())

    def _part_on_device(self, block: Block) -> Part | None:
        if block in self.on_host:
            return None
        if part := self.parts.get(block):
            return part
        if block.foreign:
            return None
        return "gathered" if block.resized else _PART_BY_PHASE[self._phase_of(block)]


class LoopTracker:
    """Knows the current step, phase and module, in the backward pass too."""

    def __init__(self) -> None:
        self.step = 0
        self.phase: Phase = "load"
        """Never "backward": `point` asks autograd whether a backward pass is running."""
        self.paths: Mapping[nn.Module, str] = {}
        self._call_stack: list[str | None] = [None]
        # Autograd numbers its nodes in order. Those from `_first_nodes[i]` up to the next entry
        # were made by the module `_node_modules[i]`, to which their backward is attributed.
        self._first_nodes = [0]
        self._node_modules: list[str | None] = [None]

    def follow(self) -> None:
        register_module_forward_pre_hook(self._enter)
        register_module_forward_hook(self._leave, always_call=True)

    @property
    def depth(self) -> int:
        """The number of forward calls in progress."""
        return len(self._call_stack) - 1

    def point(self) -> LoopPoint:
        if not autograd.in_backward():
            return LoopPoint(self.step, self.phase, self._call_stack[-1])
        node = autograd.running_node_number()
        # A forward call within backward is the recomputation of a checkpointed module.
        if self.depth or node is None or node > autograd.next_node_number():
            return LoopPoint(self.step, "backward", self._call_stack[-1])
        module = self._node_modules[bisect.bisect(self._first_nodes, node) - 1]
        return LoopPoint(self.step, "backward", module)

    def _enter(self, module: nn.Module, _inputs: object) -> None:
        self._call_stack.append(self.paths.get(module, self._call_stack[-1]))
        self._mark_next_node()

    def _leave(self, *_: object) -> None:
        self._call_stack.pop()
        self._mark_next_node()

    def _mark_next_node(self) -> None:
        self._first_nodes.append(autograd.next_node_number())
        self._node_modules.append(self._call_stack[-1])


@dataclass
class _Logits:
    """The logits of one forward pass, from their allocation until their gradient arrives.

    A block that is allocated between the log's entries `start` and `end`, and whose last dimension
    is `width`, is taken for a copy or a gradient of the logits.
    """

    width: int
    step: int
    start: int
    end: int | None = None


class Accountant:
    """Watches a dry run. Call `follow` before the steps, and `memory` after them.

    A scenario calls `loaded` and `wrapped` first. A script, whose stages are not known, calls
    `watch` whenever it has a new model, and `leave_out_the_host` in the end.
    """

    def __init__(self) -> None:
        self.tracker = LoopTracker()
        self.storages = Storages(self._enter)
        self.collectives: dict[int, list[tuple[str, int]]] = {}
        """For each step, its collectives' names and unsharded bytes."""
        self.optimizer_steps = 0
        self.checkpointing = CheckpointDetector()
        self._log = AllocationLog()
        self._inventory = Inventory({})
        self._offloaded: set[str] = set()
        self._gathered: list[Block] = []
        self._logits: list[_Logits] = []
        self._inputs: list[tuple[bool, int, tuple[int, ...]]] = [(False, 0, ())]

    @property
    def largest_input(self) -> tuple[int, ...]:
        """The shape of the largest batch of tokens that a model got, or else of any tensor."""
        return max(self._inputs)[-1]

    def loaded(self, model: nn.Module) -> int:
        """Notes that the model is built. Returns the bytes of its tensors that are not on meta."""
        blocks = set(self._blocks([*model.parameters(), *model.buffers()]))
        for block in blocks:
            block.foreign = False  # Loaded weights are often made in other threads.
        # Temporaries of building the model, such as a weight before it is tied, never reach a GPU.
        self._log.on_host |= self._released_loads()
        self.tracker.phase = "wrap"
        return sum(block.size for block in blocks)

    def wrapped(self, inventory: Inventory, whole_on_device: bool) -> None:
        """Unless the unsharded model was on the GPU, the weights that FSDP freed were not."""
        if not whole_on_device:
            self._log.on_host |= self._released_loads()
            self._log.on_host |= self._released_casts()
        self.watch(inventory)

    def watch(self, inventory: Inventory) -> None:
        self._inventory, self.tracker.paths = inventory, inventory.paths
        self._offloaded = {name for name, unit in inventory.owners.items() if unit.settings.offload}

    def keep_on_host(self, model: nn.Module) -> None:
        """Acts as if the script had not put the unsharded model on the GPU."""
        for block in self._blocks(model.parameters()):
            block.on_gpu = False

    def leave_out_the_host(self) -> None:
        """Of what a script made before its first step, only the GPU's part is counted."""
        self._log.assign(self._blocks(self._inventory.buffers().values()), "parameters")
        for block in self._log.allocated_in("load"):
            block.foreign |= not block.on_gpu

    def follow(self) -> None:
        self.tracker.follow()
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward, with_kwargs=True)
        optimizer_hooks.register_optimizer_step_pre_hook(self._before_optimizer_step)
        optimizer_hooks.register_optimizer_step_post_hook(self._after_optimizer_step)

    def note_collective(self, operation: str, unsharded: list[Tensor]) -> None:
        nbytes = sum(tensor.nbytes for tensor in unsharded)
        # Ring attention's traffic follows the length of the batch, which is no part of a plan.
        if not is_called_from("shardcheck.fake_cuda.attention"):
            self.collectives.setdefault(self.tracker.step, []).append((operation, nbytes))
        if collective_kind(operation) in ("all-gather", "reduce-scatter"):
            self._gathered += self._blocks(unsharded)

    def highest_bytes(self) -> int:
        return max((moment.total for moment in self._log.timeline()), default=0)

    def memory(self, workload: Workload) -> Memory:
        log = self._log
        self._assign_parameters()
        log.assign(self._gathered, "gathered")
        log.assign(self._tied_gradients(), "gathered")
        log.assign(self._logit_blocks(), "logits")
        if self._offloaded and self._offloaded == set(self._inventory.owners):
            log.on_host.update(log.allocated_in("optimizer"))
        timeline = log.timeline()
        loading = max((each for each in timeline if not each.step), key=lambda each: each.total)
        running = max((each for each in timeline if each.step), key=lambda each: each.total)
        host_bytes = sum(block.size for block in log.on_host)
        return Memory(workload, loading, running, tuple(timeline), host_bytes)

    def _enter(self, block: Block, change: int) -> None:
        self._log.enter(block, change, self.tracker.point())

    def _released_loads(self) -> set[Block]:
        """The blocks that were allocated while the model was built, and have since been freed."""
        return {block for block in self._log.allocated_in("load") if not block.size}

    def _released_casts(self) -> set[Block]:
        """Master copies of weights that were on the host, which FSDP has since freed too."""
        released = (block for block in self._log.allocated_in("wrap") if not block.size)
        return {block for block in released if block.cast_of in self._log.on_host}

    def _tied_gradients(self) -> list[Block]:
        """Each use of a tied weight gives an unsharded gradient; only their sum reaches FSDP."""
        parameters = self._inventory.parameters.values()
        shapes = {each.shape for each in parameters if len(each.slots) > 1}
        return [block for block in self._log.allocated_in("backward") if block.shape in shapes]

    def _assign_parameters(self) -> None:
        for name, parameter in self._inventory.parameters.items():
            self._assign(parameter.weight(), "parameters", name in self._offloaded)
            self._assign(parameter.gradient(), "gradients", name in self._offloaded)

    def _assign(self, tensors: object, part: Part, on_host: bool) -> None:
        blocks = list(self._blocks(tensors_in(tensors)))
        self._log.assign(blocks, part)
        if on_host:
            self._log.on_host.update(blocks)

    def _before_optimizer_step(self, *_: object) -> None:
        self._assign_parameters()
        self.tracker.phase = "optimizer"

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.tracker.phase = "forward"
        self.optimizer_steps += 1
        for parameter, state in optimizer.state.items():
            on_host = not self._log.on_host.isdisjoint(self._blocks(tensors_in(parameter)))
            self._assign(state, "optimizer", on_host)

    def _before_forward(self, module: nn.Module, _inputs: object) -> None:
        is_training = torch.is_grad_enabled() or autograd.in_checkpoint()
        if is_training and module in self._inventory.paths:
            self.checkpointing.see(self._inventory.paths[module], module)

    def _after_forward(self, module: nn.Module, args: object, kwargs: object, output: Any) -> None:
        if not self.tracker.step:
            return
        if not self.tracker.depth and module in self._inventory.paths:
            for tensor in tensors_in((args, kwargs)):
                are_tokens = tensor.ndim == 2 and not tensor.is_floating_point()
                self._inputs.append((are_tokens, tensor.numel(), tuple(tensor.shape)))
        # The module now holds its unsharded parameters. Any that turn out to be the shards
        # themselves keep the part "parameters", which `memory` assigns first.
        if module in self._inventory.paths:
            self._gathered += self._blocks(module.parameters(recurse=False))
        # The logits are a transformers output's `.logits`, or else what the root module returns.
        logits = getattr(output, "logits", None if self.tracker.depth else output)
        if type(logits) is Tensor and logits.ndim > 1 and not autograd.in_backward():
            start = self._log.first_entry[self.storages.block(logits)]
            found = _Logits(logits.shape[-1], self.tracker.step, start)
            self._logits.append(found)
            if logits.requires_grad:
                logits.register_hook(lambda _: setattr(found, "end", len(self._log.entries)))

    def _logit_blocks(self) -> Iterator[Block]:
        for logits in self._logits:
            for block, _, point in self._log.entries[logits.start : logits.end]:
                is_new = self._log.first_entry[block] >= logits.start and not block.resized
                is_in_pass = point.step == logits.step and point.phase != "optimizer"
                if is_new and is_in_pass and block.shape[-1:] == (logits.width,):
                    yield block

    def _blocks(self, tensors: Iterable[Tensor]) -> Iterator[Block]:
        for tensor in tensors:
            if not (local := local_part(tensor)).is_meta:
                yield self.storages.block(local)
