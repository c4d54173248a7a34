"""Tapes the first steps of one rank, and writes a file for each. See [Note: The tape]."""

import itertools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.optim import Optimizer

from shardcheck.data.events import Collective, Transfer
from shardcheck.data.gradients import NotTaped, Taped
from shardcheck.data.schedule import NormTaken
from shardcheck.launch.rank import Rank
from shardcheck.oracles.tape import holdings
from shardcheck.oracles.tape.functions import watch_custom_gradients
from shardcheck.oracles.tape.graph import Held, StepTape
from shardcheck.oracles.tape.mode import TapeMode
from shardcheck.oracles.tape.recording import Recording
from shardcheck.oracles.tape.step import OpenStep
from shardcheck.parallel.fsdp import Fsdp2Unit
from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import is_called_from
from shardcheck.record.autograd import in_backward, is_split_backward
from shardcheck.record.inventory import Inventory
from shardcheck.record.modes import put_lowest
from shardcheck.record.operators import tensors_of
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
    is_nested: bool
    """The optimizer around it may have changed the gradients since they were noted."""
    has_communicated: bool = False


class Taper(Oracle):
    """The mode is on from a step's first forward to its optimizer, except during backward."""

    def __init__(self, rank: Rank, limit: int, steps_beside_reference: int) -> None:
        """`limit` is the memory that the replay may use for this rank's part of one step."""
        self._rank, self._limit = rank, limit
        self._steps_beside_reference = steps_beside_reference
        self._inventory = Inventory({})
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._step: OpenStep | None = None
        self._stepping: _Stepping | None = None
        self._carried: tuple[Recording, dict[str, Held]] | None = None
        self._calls = Counter[Hashable]()
        self._last_call: Hashable = None
        self._uniform: set[str] = set()
        self._saved_steps = self._saved_bytes = 0
        self._files = itertools.count()
        self._is_done = self._steps_in_backward = False
        patch(torch.autograd, "_engine_run_backward", self._run_backward)
        patch(FSDPParamGroup, "unshard", self._unshard)
        patch(FSDPParamGroup, "post_backward", self._reduce)
        patch(FlatParamHandle, "_writeback_tensor", _write_back)
        patch(dist.Work, "wait", _untaped)
        watch_custom_gradients(self)

    @property
    def mode(self) -> TapeMode | None:
        return self._step.mode if self._step else None

    @property
    def collectives(self) -> int:
        return self._calls.total()

    @property
    def _running(self) -> OpenStep | None:
        """The open step, if its mode is on."""
        step = self._step
        return step if step and step.mode.is_installed and not in_backward() else None

    @property
    def _has_reference(self) -> bool:
        return holdings.is_plain_fsdp(self._inventory) and not self._steps_in_backward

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
        # DTensor's own collectives keep the meaning that a whole tensor has.
        if self._stepping and not is_called_from("torch.distributed.tensor"):
            self._stepping.has_communicated = True

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def before_next_model(self) -> None:
        self._saved_steps, self._is_done = 0, False
        self._uniform.clear()

    def before_fsdp(self) -> None:
        self._inventory = Inventory({})
        self._drop_step()

    def track(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._add_parameters()

    def before_forward(self) -> None:
        if self._is_done:
            return
        if self._step is None:
            recording, held = self._carried or (Recording(self._limit), {})
            self._step = OpenStep(TapeMode(recording, lambda: self._last_call), held)
        self._add_parameters()
        put_lowest(TapeMode, self._step.mode)

    before_prefetch = before_forward

    def _add_parameters(self) -> None:
        if step := self._step:
            groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
            with step.recording.bookkeeping():
                step.add_parameters(self._inventory, {t for each in groups for t in each["params"]})

    def _unshard(self, original: Function, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if step := self._running:
            with self._rank.own_code(), step.recording.bookkeeping():
                step.add_unnamed(Fsdp2Unit(group).parameters())
        return original(group, *args, **kwargs)

    def _run_backward(self, original: Function, roots: Any, *args: Any, **kwargs: Any) -> Any:
        """The mode is off meanwhile. It would cost time, and make some formulas round otherwise."""
        if (step := self._running) is None:
            return original(roots, *args, **kwargs)
        seeds, _, creates_graph, inputs, *_ = args
        accumulates = kwargs.get("accumulate_grad", False)
        if creates_graph and not accumulates:  # As for a gradient penalty: a part of the loss.
            return original(roots, *args, **kwargs)
        put_lowest(TapeMode, None)
        if is_training := accumulates or is_split_backward():
            with self._rank.own_code(), step.recording.bookkeeping():
                step.before_backward(roots, seeds)
        if accumulates and inputs:
            step.recording.note_caveat("backward is limited to some `inputs`")
        try:
            results = original(roots, *args, **kwargs)
            if is_training:
                with self._rank.own_code(), step.recording.bookkeeping():
                    step.after_backward(tensors_of(results))
        finally:
            put_lowest(TapeMode, step.mode)
        return results

    def _reduce(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        """A pipeline has FSDP reduce the gradients after the last backward has returned."""
        if (step := self._running) is None:
            original(*args, **kwargs)
            return
        put_lowest(TapeMode, None)
        original(*args, **kwargs)
        with self._rank.own_code(), step.recording.bookkeeping():
            step.after_backward()
        put_lowest(TapeMode, step.mode)

    def before_update(self, optimizer: Optimizer) -> None:
        if (step := self._step) is None:
            return
        put_lowest(TapeMode, None)
        if step.mode.edits and step.mode.edits.has_taken_own_norm:
            self._rank.emit(NormTaken())
        self._steps_in_backward |= in_backward()
        with step.recording.bookkeeping():
            call = None
            if not self._has_reference:
                call = holdings.describe_optimizer(optimizer, self._inventory)
                if self._stepping and step.optimizers:
                    step.optimizers.pop()  # That was a container, which steps this optimizer.
            step.before_update(self._inventory.held_by(optimizer), call)
        self._stepping = _Stepping(random_digest(), is_nested=self._stepping is not None)

    def after_update(self, optimizer: Optimizer) -> None:
        step, stepping, self._stepping = self._step, self._stepping, None
        if step is None or stepping is None:
            return
        if stepping.has_communicated:
            step.recording.note_caveat(f"{type(optimizer).__name__} may reduce gradients itself")
        has_drawn = random_digest() != stepping.random_state
        with step.recording.bookkeeping():
            is_plain = not (has_drawn or stepping.has_communicated or stepping.is_nested)
            step.after_update(self._inventory.held_by(optimizer), is_plain)
        if not in_backward() and self._waiting(step):
            put_lowest(TapeMode, step.mode)

    def _waiting(self, step: OpenStep) -> dict[str, Held]:
        """The parameters of the optimizers that have not stepped, such as a GAN's generator."""
        names = (name for each in self._optimizers for name in self._inventory.held_by(each))
        held = {name: step.held[name] for name in names if name in step.held}
        return {name: each for name, each in held.items() if each.leaf and not each.is_stepped}

    def compare(self, point: ComparisonPoint) -> None:
        if point.kind != "update" or (step := self._step) is None:
            return
        self._drop_step()
        if not step.recording.lost and any(held.is_stepped for held in step.held.values()):
            self._save(step, point)
        if step.recording.lost:
            self._rank.emit(NotTaped(step.recording.lost))
            self._is_done = True
        self._is_done |= not self._optimizers  # The tape ends a step at its optimizer.
        if not self._is_done and (waiting := self._waiting(step)):
            # The next step may differentiate through what this one has computed.
            self._carried = step.recording, waiting

    def _drop_step(self) -> None:
        if self._step:
            self._step.mode.is_over = True
            put_lowest(TapeMode, None)
        self._step = self._carried = None

    def _save(self, step: OpenStep, point: ComparisonPoint) -> None:
        # Adam's first update is +lr or -lr, so short vectors of ones can stay equal by chance.
        self._uniform.update(name for name, held in step.held.items() if held.is_uniform)
        for name in self._uniform & step.held.keys():
            step.held[name].is_uniform = True
        tape = StepTape(
            step.recording.nodes,
            step.losses,
            {name: step.held[name] for name in point.inventory.parameters if name in step.held},
            step.optimizers,
            holdings.tensor_mesh(point.inventory),
            point.precision.reduce,
            step.recording.caveat,
        )
        path = self._rank.scratch / f"tape-{next(self._files)}-{self._rank.index}"
        try:
            tape.save(path)
        except (OSError, TypeError) as error:  # A full disk, or an argument that cannot be pickled.
            path.unlink(missing_ok=True)
            step.recording.lost = f"it cannot be saved ({error})"
            return
        self._rank.emit(Taped(point.step, str(path), bool(tape.optimizers)))
        self._saved_steps += 1
        self._saved_bytes += step.recording.nbytes * self._rank.world_size
        wanted = self._steps_beside_reference if self._has_reference else STEPS
        self._is_done = self._saved_steps >= wanted or self._saved_bytes > _ENOUGH_BYTES


def _write_back(original: Function, handle: Any, source: Any, flat: Any, /, *args: Any) -> None:
    """After accelerate has upcast a flat parameter, FSDP1 copies the same weights into it again.

    The tape already has them there as parameters, and would take the copy for a constant.
    """
    if source is not None and flat is handle.flat_param and source.dtype != flat.dtype:
        _untaped(original, handle, source, flat, *args)
    else:
        original(handle, source, flat, *args)


def _untaped(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """gloo copies some results into place while they are waited for."""
    with torch._C._DisableTorchDispatch():
        return original(*args, **kwargs)
