"""Sees which modules activation checkpointing covers, and which it recomputes in backward."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shardcheck.data.facts import CheckpointedWithoutGradient, Checkpointing, Recomputed
from shardcheck.data.finding import Location
from shardcheck.data.layout import is_within
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.autograd import in_checkpoint, in_reentrant_checkpoint
from shardcheck.record.probes.probe import Probe
from shardcheck.record.randomness import random_digest

# Names of attributes by which models commonly turn checkpointing on.
_SWITCHES = frozenset(
    f"{use}{of}{noun}"
    for use in ("", "use_")
    for of in ("", "activation_", "grad_", "gradient_")
    for noun in ("checkpoint", "checkpointing", "checkpoint_activations", "ckpt", "recompute")
)


class CheckpointDetector:
    """Sees which modules are checkpointed, and which have a switch on but run in eval mode.

    Real runs and dry runs share this class. An attribute's name is only a suspicion, which
    `Checkpointing.inactive` confirms against a run in train mode.
    """

    def __init__(self) -> None:
        self._in_eval_mode: set[str] = set()
        self._checkpointed: set[str] = set()

    def see(self, path: str, module: nn.Module) -> None:
        """To be called as the module's forward begins, in a training pass."""
        if in_checkpoint():
            self._checkpointed.add(path)
        if not module.training and _has_switch_on(module) and _trains(module):
            self._in_eval_mode.add(path)

    def fact(self) -> Checkpointing:
        return Checkpointing(_outermost(self._in_eval_mode), _outermost(self._checkpointed))


def force_train_mode() -> None:
    """Acts as if the program called `model.train()` before each training pass."""

    def train(module: nn.Module, _inputs: object) -> None:
        if torch.is_grad_enabled():
            module.train()

    register_module_forward_pre_hook(train)


class CheckpointingProbe(Probe):
    """Sees recomputations that draw new random numbers, and checkpoints that backward misses."""

    _is_training_forward = False

    def set_up(self) -> None:
        """Also called after each backward, since all of this describes one training pass."""
        self._in_backward = False
        self._state_before_backward = 0
        self._recomputed_at: Location | None = None
        self._detector = CheckpointDetector()
        # The paths of the modules that ran in reentrant checkpoints, each with the user's line.
        self._reentrant: dict[str, Location | None] = {}
        self._recomputed: set[str] = set()
        # The path of each module call in forward, with a digest of the RNG state at that time.
        self._entries: set[tuple[str, int]] = set()
        # Whether every recomputation has begun in the same RNG state as a call in forward.
        self._replays = True

    def before_forward(self) -> None:
        self._is_training_forward = torch.is_grad_enabled() or in_reentrant_checkpoint()

    def enter(self, module: nn.Module, inputs: object) -> None:
        if (path := self.inventory.paths.get(module)) is None:
            return
        if self._in_backward or self._is_training_forward:
            self._detector.see(path, module)
        if self._in_backward:
            if not self._recomputed:
                self._recomputed_at = current_user_line()
            self._recomputed.add(path)
            self._replays &= (path, random_digest()) in self._entries
        elif self._is_training_forward:
            self._entries.add((path, random_digest()))
            if not torch.is_grad_enabled() and in_reentrant_checkpoint():
                self._reentrant[path] = current_user_line()

    def before_backward(self) -> None:
        self._in_backward = True
        self._state_before_backward = random_digest()

    def after_backward(self) -> None:
        self.emit_once(self._detector.fact())
        if self._recomputed:
            # torch's checkpoint restores the RNG state after recomputing. A hand-written one may
            # only seed the RNG as it did in forward, which is just as correct.
            drew = random_digest() != self._state_before_backward and not self._replays
            self.emit_once(Recomputed(_outermost(self._recomputed), drew, self._recomputed_at))
        self._emit_missed()
        self.set_up()

    def crashed(self, error: BaseException) -> None:
        # With nothing trainable after the checkpoints, there is no graph at all.
        if "does not require grad" in str(error):
            self._emit_missed()

    def _emit_missed(self) -> None:
        if missed := _outermost(path for path in self._reentrant if path not in self._recomputed):
            self.emit_once(CheckpointedWithoutGradient(missed, self._reentrant[missed[0]]))


def _has_switch_on(module: nn.Module) -> bool:
    attributes = vars(module)
    return any(attributes[name] is True for name in _SWITCHES.intersection(attributes))


def _trains(module: nn.Module) -> bool:
    # Inside its unit's forward, FSDP1 has taken a module's parameters away.
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return not flags or any(flags)


def _outermost(paths: Iterable[str]) -> tuple[str, ...]:
    kept: list[str] = []
    for path in sorted(paths):
        if not any(is_within(path, outer) for outer in kept):
            kept.append(path)
    return tuple(kept)
