"""Tapes the first steps of one rank, and writes a file for each. See [Note: The tape]."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.optim import Optimizer

from shardcheck.data.events import Collective, Transfer
from shardcheck.data.gradients import NotTaped, Taped
from shardcheck.launch.rank import Rank
from shardcheck.oracles.tape import holdings
from shardcheck.oracles.tape.edits import GradientEdits
from shardcheck.oracles.tape.functions import watch_custom_gradients
from shardcheck.oracles.tape.graph import Edits, Held, Leaf, Loss, OptimizerCall, StepTape, View
from shardcheck.oracles.tape.mode import TapeMode, inner_tensors, use_mode
from shardcheck.oracles.tape.operators import tensors_of
from shardcheck.oracles.tape.recording import Recording
from shardcheck.parallel.fsdp import Fsdp2Unit
from shardcheck.parallel.parameters import LocalParameter
from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import is_called_from
from shardcheck.record.autograd import in_backward, is_split_backward
from shardcheck.record.inventory import Inventory
from shardcheck.record.oracle import ComparisonPoint, Oracle
from shardcheck.record.randomness import random_digest

STEPS = 4
"""Enough to get past a warm-up's rate of 0, and past an adapter that starts at zero."""
# No further step is taped once the tapes of all ranks come to this many bytes.
_ENOUGH_BYTES = 1 << 30


@dataclass
class _Stepping:
    """An optimizer's step that is under way."""

    random_state: int
    has_communicated: bool = False


class Taper(Oracle):
    def __init__(self, rank: Rank, limit: int, steps_beside_reference: int) -> None:
        """`limit` is the memory that the replay may use for this rank's part of one step."""
        self._rank, self._limit = rank, limit
        self._steps_beside_reference = steps_beside_reference
        self._inventory = Inventory({})
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._calls = Counter[Hashable]()
        self._last_call: Hashable = None
        self._steps = self._nbytes = 0
        self._is_done = self._steps_in_backward = False
        self.mode: TapeMode | None = None
        self.collectives = 0
        self._forget_step()
        patch(torch.autograd, "_engine_run_backward", self._run_backward)
        patch(FSDPParamGroup, "unshard", self._unshard)
        patch(FSDPParamGroup, "post_backward", self._reduce)
        patch(dist.Work, "wait", _untaped)
        watch_custom_gradients(self)

    def _forget_step(self) -> None:
        if self.mode:
            self.mode.lost = "its step is over"
            use_mode(None)
        self.mode = None
        self._carried: Recording | None = None
        self._held: dict[str, Held] = {}
        self._losses: list[Loss] = []
        self._calls_of_optimizers: list[OptimizerCall] = []
        self._has_run_backward = False
        self._stepping: _Stepping | None = None
        self._unnamed: dict[Tensor, Leaf] = {}

    # The forward passes.

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def before_fsdp(self) -> None:
        self._inventory = Inventory({})
        self._forget_step()

    def track(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._add_parameters()

    def before_forward(self) -> None:
        if self._is_done:
            return
        if self.mode is None:
            self.mode = TapeMode(self._carried or Recording(self._limit), lambda: self._last_call)
        self._add_parameters()
        use_mode(self.mode)

    before_prefetch = before_forward

    def before_call(self, call: Collective | Transfer) -> None:
        # Ranks begin to tape at different moments, so calls are counted from the very first.
        channel: Hashable
        if isinstance(call, Collective):
            channel = call.group, call.members
        elif call.operation == "send":
            channel = call.group, self._rank.index, call.peer, call.tag
        else:
            channel = call.group, call.peer, self._rank.index, call.tag
        self._calls[channel] += 1
        self._last_call = channel, self._calls[channel]
        self.collectives += 1
        # DTensor's own collectives keep the meaning that a whole tensor has.
        if self._stepping and not is_called_from("torch.distributed.tensor"):
            self._stepping.has_communicated = True

    def _add_parameters(self) -> None:
        if (mode := self.mode) is None:
            return
        parameters = self._inventory.parameters
        with mode.bookkeeping():
            new = [name for name in parameters if name not in self._held]
            self._held |= holdings.describe_parameters(self._inventory, new) if new else {}
            # A program may freeze its adapters for one pass, and the step may begin with that.
            optimized = {t for each in self._optimizers for t in _tensors_in(each)} if new else ()
            for name, parameter in parameters.items():
                trains = parameter.handle.requires_grad or parameter.handle in optimized
                if trains and self._held[name].leaf is None:
                    early = self._unnamed.pop(parameter.handle, None)
                    self._held[name].leaf = early or mode.recording.leaf(_weight(parameter))

    def _unshard(self, original: Function, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A pipeline has FSDP gather a stage before the recorder has seen that model."""
        if (mode := self.mode) and mode.is_installed and not in_backward():
            with mode.bookkeeping():
                for parameter in Fsdp2Unit(group).parameters():
                    weight = _weight(parameter)
                    if parameter.handle.requires_grad and not mode.recording.sources(weight):
                        self._unnamed[parameter.handle] = mode.recording.leaf(weight)
        return original(group, *args, **kwargs)

    # The backward passes.

    def _run_backward(self, original: Function, roots: Any, *args: Any, **kwargs: Any) -> Any:
        """The mode is off meanwhile. It would cost time, and make some formulas round otherwise."""
        mode = self.mode
        if mode is None or not mode.is_installed or in_backward():
            return original(roots, *args, **kwargs)
        seeds, _, creates_graph, inputs, *_ = args
        accumulates = kwargs.get("accumulate_grad", False)
        if creates_graph and not accumulates:  # As for a gradient penalty: a part of the loss.
            return original(roots, *args, **kwargs)
        use_mode(None)
        if is_training := accumulates or is_split_backward():
            with self._rank.own_code(), mode.bookkeeping():
                self._note_earlier_gradients(mode)
                self._note_losses(mode, roots, seeds)
            if accumulates and inputs:
                mode.note_caveat("backward is limited to some `inputs`")
        results = None
        try:
            results = original(roots, *args, **kwargs)
        finally:
            if is_training:
                self._note_reduced_gradients(mode, tensors_of(results))
            use_mode(mode)
        return results

    def _reduce(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        """A pipeline has FSDP reduce the gradients after the last backward has returned."""
        mode = self.mode
        if mode is None or not mode.is_installed:
            original(*args, **kwargs)
            return
        use_mode(None)
        original(*args, **kwargs)
        self._note_reduced_gradients(mode)
        use_mode(mode)

    def _note_earlier_gradients(self, mode: TapeMode) -> None:
        for held, parameter in self._trained():
            gradient = _gradient(parameter)
            if not self._has_run_backward:
                if gradient is not None and gradient.any():
                    held.leftover = gradient.clone()
            elif held.reduced is not None:
                edits = mode.edits.of(gradient) if mode.edits and gradient is not None else None
                is_changed = edits is not None and (edits.is_rewritten or edits.clip != 1)
                if gradient is None or is_changed:
                    held.obstacle = "its gradient is cleared or changed between two backward passes"
        self._has_run_backward = True

    def _note_losses(self, mode: TapeMode, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        """Any root but a scalar carries a gradient on, as in an early stage of a pipeline."""
        for root, seed in zip(roots, seeds, strict=True):
            if not isinstance(root, Tensor) or root.numel() != 1 or seed is None:
                continue
            (loss, *_), (seed, *_) = inner_tensors(root), inner_tensors(seed)
            value = mode.recording.read(loss)
            if not isinstance(value, View):
                mode.note_caveat("a loss was made out of the tape's sight")
            elif not mode.recording.sources(seed):
                self._losses.append(Loss(value, loss.item(), seed.item()))

    def _note_reduced_gradients(self, mode: TapeMode, returned: Sequence[Tensor] = ()) -> None:
        """`returned` are those of `autograd.grad`, which a zero-bubble pipeline then assigns."""
        with self._rank.own_code(), mode.bookkeeping():
            for unit in self._inventory.units:
                unit.wait_for_gradients()
            gradients = [inner_tensors(each)[0] for each in returned]
            for held, parameter in self._trained():
                if not held.is_stepped and (gradient := _gradient(parameter)) is not None:
                    held.reduced = gradient.clone()
                    gradients.append(gradient)
            mode.edits = GradientEdits(gradients)

    def _trained(self) -> list[tuple[Held, LocalParameter]]:
        parameters = self._inventory.parameters
        pairs = ((self._held.get(name), parameter) for name, parameter in parameters.items())
        return [(held, parameter) for held, parameter in pairs if held and held.leaf]

    # The update.

    def before_update(self, optimizer: Optimizer) -> None:
        if (mode := self.mode) is None:
            return
        self._steps_in_backward |= in_backward()
        has_reference = self._has_reference
        if self._stepping and self._calls_of_optimizers:
            self._calls_of_optimizers.pop()  # It is a container, which steps other optimizers.
        use_mode(None)
        with mode.bookkeeping():
            for name, parameter in self._inventory.held_by(optimizer).items():
                if (held := self._held.get(name)) and held.leaf and not held.is_stepped:
                    _note_received(held, parameter, mode.edits)
                    if held.leftover is not None:
                        mode.note_caveat("gradients are left over from before the step")
                    if held.edits.is_foreign:
                        mode.note_caveat("gradients are replaced before the optimizer's step")
                    if not has_reference:
                        held.weight = parameter.weight().clone()
            if not has_reference:
                names: dict[Tensor, list[str]] = {}
                for name, parameter in self._inventory.parameters.items():
                    names.setdefault(parameter.handle, []).append(name)
                self._calls_of_optimizers.append(holdings.describe_optimizer(optimizer, names))
        self._stepping = _Stepping(random_digest())

    def after_update(self, optimizer: Optimizer) -> None:
        mode, stepping, self._stepping = self.mode, self._stepping, None
        if mode is None or stepping is None:
            return
        if stepping.has_communicated:
            mode.note_caveat(f"{type(optimizer).__name__} may reduce the gradients itself")
        if self._calls_of_optimizers:
            is_plain = random_digest() == stepping.random_state and not stepping.has_communicated
            self._calls_of_optimizers[-1].is_plain = is_plain
            for name, parameter in self._inventory.held_by(optimizer).items():
                if (held := self._held.get(name)) and held.is_stepped and held.updated is None:
                    held.updated = parameter.weight().clone()
        if not in_backward() and self._waiting():
            use_mode(mode)

    def _waiting(self) -> dict[str, Held]:
        """The parameters of the optimizers that have not stepped, such as a GAN's generator."""
        names = {name for each in self._optimizers for name in self._inventory.held_by(each)}
        held = self._held.items()
        return {
            name: each for name, each in held if name in names and each.leaf and not each.is_stepped
        }

    def compare(self, point: ComparisonPoint) -> None:
        if point.kind != "update" or (mode := self.mode) is None:
            return
        lost = mode.lost
        if lost is None and any(held.is_stepped for held in self._held.values()):
            self._save(mode, point)
        elif lost:
            self._rank.emit(NotTaped(lost))
            self._is_done = True
        waiting = {} if self._is_done else self._waiting()
        self._forget_step()
        if waiting:  # The next step may differentiate through what this one has computed.
            self._carried = mode.recording
            for name, held in waiting.items():
                self._held[name] = replace(held, reduced=None, leftover=None, obstacle=None)

    def _save(self, mode: TapeMode, point: ComparisonPoint) -> None:
        use_mode(None)
        tape = StepTape(
            mode.recording.nodes,
            self._losses,
            {name: self._held[name] for name in point.inventory.parameters if name in self._held},
            self._calls_of_optimizers,
            holdings.tensor_mesh(point.inventory),
            point.precision.reduce,
            mode.caveat,
        )
        path = self._rank.scratch / f"tape-{point.step}-{self._rank.index}"
        try:
            tape.save(path)
        except (OSError, TypeError) as error:  # A full disk, or an argument that cannot be pickled.
            path.unlink(missing_ok=True)
            self._rank.emit(NotTaped(f"it cannot be saved ({error})"))
            self._is_done = True
            return
        self._rank.emit(Taped(point.step, str(path)))
        self._steps += 1
        self._nbytes += mode.recording.nbytes * self._rank.world_size
        steps = self._steps_beside_reference if self._has_reference else STEPS
        self._is_done = self._steps >= steps or self._nbytes > _ENOUGH_BYTES

    @property
    def _has_reference(self) -> bool:
        return holdings.is_plain_fsdp(self._inventory) and not self._steps_in_backward


def _untaped(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """gloo copies some results into place while they are waited for."""
    with torch._C._DisableTorchDispatch():
        return original(*args, **kwargs)


def _tensors_in(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _weight(parameter: LocalParameter) -> Tensor:
    return inner_tensors(parameter.weight())[0]


def _gradient(parameter: LocalParameter) -> Tensor | None:
    gradient = parameter.gradient()
    return None if gradient is None else inner_tensors(gradient)[0].to_dense()


def _note_received(held: Held, parameter: LocalParameter, edits: GradientEdits | None) -> None:
    gradient, reduced = _gradient(parameter), held.reduced
    held.is_stepped, held.reduced = True, None
    if gradient is None:
        held.edits = Edits(is_rewritten=reduced is not None)
    elif edits and (found := edits.of(gradient)):
        held.edits = found
    else:  # A sparse gradient has no edits.
        held.edits = Edits(is_foreign=reduced is None or not gradient.equal(reduced))
    held.received = reduced if held.edits.is_rewritten or gradient is None else gradient.clone()
    held.parts = holdings.gradient_parts(parameter)
