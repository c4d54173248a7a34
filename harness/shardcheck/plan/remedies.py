"""Tries the usual ways to save memory on the user's own set-up, by simulating each."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from shardcheck.data.layout import NEVER_CALLED, Layout, enclosing
from shardcheck.data.memory import SHARDED_PARTS, Memory, Remedy
from shardcheck.errors import BadInput
from shardcheck.plan.describe import owners_of, unit_paths
from shardcheck.plan.dry_run import dry_run
from shardcheck.plan.fsdp_overrides import add_units, compute_in
from shardcheck.plan.rank import DryRun, DryRunSetup
from shardcheck.plan.workload import enable_checkpointing

_WORTH_A_UNIT = 0.1
"""A module becomes a unit of its own if it holds at least this share of its unit's parameters."""
_MOST_GROWTH = 64
"""The largest factor by which a remedy multiplies the number of ranks."""


@dataclass(frozen=True)
class _Change:
    """A possible remedy: its id in the JSON report, its advice, and how to simulate it."""

    name: str
    text: str
    apply: Callable[[DryRunSetup], DryRunSetup]


_META = _Change(
    "meta-device",
    "load the model on the meta device",
    lambda setup: replace(setup, workload=replace(setup.workload, load="meta")),
)


def try_remedies(setup: DryRunSetup, run: DryRun, limit: int) -> tuple[Remedy, ...]:
    """Simulates each change alone. If none fits the limit, combines them, the best first."""
    assert run.memory is not None
    trials = _Trials(setup, limit)
    memory, base = run.memory, []
    if memory.loading.total > limit and run.loaded_bytes:
        base = [_META]  # Nothing else helps a model that cannot even be loaded.
        memory = trials.simulate(base) or memory
    if not trials.any_fits:
        alone = {change: trials.simulate([*base, change]) for change in _applicable_changes(run)}
        trials.simulate([*base, _more_ranks(setup.world_size, memory, limit)])
        peaks = {change: each.needed_bytes for change, each in alone.items() if each}
        _combine(trials, base, sorted(peaks, key=peaks.__getitem__))
    return tuple(trials.remedies.values())


class _Trials:
    """The combinations of changes that have been simulated, each only once."""

    def __init__(self, setup: DryRunSetup, limit: int) -> None:
        self.setup, self.limit = setup, limit
        self.remedies: dict[str, Remedy] = {}
        self._known: dict[str, Memory | None] = {}

    @property
    def any_fits(self) -> bool:
        return any(remedy.fits for remedy in self.remedies.values())

    def simulate(self, changes: Sequence[_Change]) -> Memory | None:
        name = " + ".join(change.name for change in changes)
        text = " + ".join(change.text for change in changes)
        if text in self._known:
            return self._known[text]
        setup = replace(self.setup, label=f"trying {name}")
        for change in changes:
            setup = change.apply(setup)
        try:
            memory = dry_run(setup).memory
        except BadInput:  # The change does not apply, such as checkpointing without layers.
            memory = None
        self._known[text] = memory
        self.remedies[text] = Remedy(name, text)
        if memory:
            peak = memory.needed_bytes
            self.remedies[text] = Remedy(name, text, peak, memory.running.total, peak <= self.limit)
        return memory


def _combine(trials: _Trials, base: list[_Change], changes: list[_Change]) -> None:
    """Adds the changes in turn, keeping those that lower the peak, and at last adds ranks."""
    made, memory = base, None
    for change in changes:
        if trials.any_fits:
            return
        result = trials.simulate([*made, change])
        if result and (memory is None or result.needed_bytes < memory.needed_bytes):
            made, memory = [*made, change], result
    if memory and not trials.any_fits:
        trials.simulate([*made, _more_ranks(trials.setup.world_size, memory, trials.limit)])


def _applicable_changes(run: DryRun) -> Iterator[_Change]:
    assert run.layout is not None
    if run.inactive:
        text = "call model.train(), so that checkpointing acts"
        yield _Change("train-mode", text, lambda setup: replace(setup, train_mode=True))
    elif not run.checkpointing.checkpointed:
        text = "checkpoint each layer" + (", and call model.train()" if run.is_in_eval else "")
        yield _model_change("checkpointing", text, enable_checkpointing, train=run.is_in_eval)
    if paths := _finer_units(run.layout):
        classes = ", ".join(sorted({run.layout.modules[path] for path in paths}))
        text = f"make {len(paths)} more units ({classes})"
        yield _model_change("finer-units", text, lambda model: _add_units_at(paths, model))
    if any(map(run.layout.computes_in_fp32, run.layout.units)):
        yield _model_change("bf16", "compute in bf16", lambda _: compute_in(torch.bfloat16))


def _model_change(
    name: str, text: str, change: Callable[[nn.Module], object], train: bool = False
) -> _Change:
    """Calls `change` on the model before it is wrapped, and with `train` forces train mode."""

    def apply(setup: DryRunSetup) -> DryRunSetup:
        changes = (*setup.changes, change)
        return replace(setup, changes=changes, train_mode=setup.train_mode or train)

    return _Change(name, text, apply)


def _add_units_at(paths: set[str], model: nn.Module) -> None:
    add_units({module for path, module in model.named_modules() if path in paths})


def _more_ranks(world_size: int, memory: Memory, limit: int) -> _Change:
    """Doubles the ranks until the sharded parts should fit beside the rest, with 5% to spare."""
    peak = memory.running
    sharded = sum(peak.parts[part] for part in SHARDED_PARTS)
    room = 0.95 * limit - (peak.total - sharded)
    factor = 2
    while room > 0 and sharded / factor > room and factor < _MOST_GROWTH:
        factor *= 2
    ranks = world_size * factor
    return _Change("more-ranks", f"use {ranks} ranks", lambda old: replace(old, world_size=ranks))


def _finer_units(layout: Layout) -> set[str]:
    """The modules to wrap as well: the layers, or if they are units, each unit's large parts.

    A module is left out if wrapping it would split a tied parameter between units.
    """
    wrapped = unit_paths(layout)
    layers = layout.layers
    paths = layers - wrapped or _large_parts(layout, wrapped | layers)
    splitting_ties: set[str] = set()
    for parameter in layout.parameters.values():
        owners = owners_of(parameter, paths | wrapped)
        if len(owners) > 1:
            splitting_ties |= owners
    return paths - splitting_ties


def _large_parts(layout: Layout, wrapped: set[str]) -> set[str]:
    """The outermost modules within each unit that hold a large share of its parameters."""
    # A module that contains a unit, or is never called, cannot be wrapped; its children can.
    unwrappable = {path for path, kind in layout.modules.items() if kind in NEVER_CALLED}
    unwrappable.update(*map(enclosing, wrapped))
    unit_sizes: Counter[str] = Counter()
    part_sizes: Counter[tuple[str, str]] = Counter()
    for parameter in layout.parameters.values():
        owner, part = min(owners_of(parameter, wrapped)), None
        for path in enclosing(parameter.name):
            if path == owner:
                break
            if path not in unwrappable:
                part = path
        unit_sizes[owner] += parameter.numel
        if part:
            part_sizes[owner, part] += parameter.numel
    sizes = part_sizes.items()
    return {part for (owner, part), size in sizes if size >= _WORTH_A_UNIT * unit_sizes[owner]}
