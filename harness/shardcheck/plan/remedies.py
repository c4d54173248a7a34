"""Tries the usual ways to save memory on the user's own set-up, by simulating each."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from shardcheck.data.layout import NEVER_CALLED, Layout, enclosing
from shardcheck.data.memory import Memory, Remedy
from shardcheck.errors import BadInput
from shardcheck.plan.describe import owners_of, unit_paths
from shardcheck.plan.dry_run import DryRun, DryRunSetup, dry_run
from shardcheck.plan.fsdp_overrides import add_units, compute_in
from shardcheck.plan.workload import enable_checkpointing, with_model_changed

_WORTH_A_UNIT = 0.1
"""The share of its unit's parameters from which a module is split off."""
_MOST_GROWTH = 64


@dataclass(frozen=True)
class _Change:
    name: str
    text: str
    apply: Callable[[DryRunSetup], DryRunSetup]


_META = _Change(
    "meta-device",
    "load the model on the meta device",
    lambda job: replace(job, workload=replace(job.workload, load="meta")),
)


def try_remedies(job: DryRunSetup, run: DryRun, limit: int) -> tuple[Remedy, ...]:
    """Each change alone; if none is enough, they are added up, the best first, until they are."""
    assert run.memory is not None
    trials = _Trials(job, limit)
    memory, base = run.memory, []
    if memory.loading.total > limit and run.loaded_bytes:
        base = [_META]  # Nothing else helps a model that cannot even be loaded.
        memory = trials.simulate(base) or memory
    if not trials.any_fits:
        alone = {change: trials.simulate([*base, change]) for change in _changes(run)}
        trials.simulate([*base, _more_ranks(job.world_size, memory, limit)])
        peaks = {change: each.needed_bytes for change, each in alone.items() if each}
        _add_up(trials, base, sorted(peaks, key=peaks.__getitem__))
    return tuple(trials.remedies.values())


class _Trials:
    def __init__(self, job: DryRunSetup, limit: int) -> None:
        self.job, self.limit = job, limit
        self.remedies: dict[str, Remedy] = {}
        self._known: dict[str, Memory | None] = {}

    @property
    def any_fits(self) -> bool:
        return any(remedy.fits for remedy in self.remedies.values())

    def simulate(self, changes: Sequence[_Change]) -> Memory | None:
        name = " + ".join(change.name for change in changes)
        text = " + ".join(change.text for change in changes)
        if text not in self._known:
            job = replace(self.job, label=f"trying {name}")
            for change in changes:
                job = change.apply(job)
            try:
                self._known[text] = dry_run(job).memory
            except BadInput:  # It cannot be made, as checkpointing cannot without layers.
                self._known[text] = None
        self.remedies[text] = Remedy(name, text)
        if memory := self._known[text]:
            peak = memory.needed_bytes
            self.remedies[text] = Remedy(name, text, peak, memory.running.total, peak <= self.limit)
        return memory


def _add_up(trials: _Trials, base: list[_Change], changes: list[_Change]) -> None:
    made, memory = base, None
    for change in changes:
        if trials.any_fits:
            return
        result = trials.simulate([*made, change])
        if result and not (memory and result.needed_bytes >= memory.needed_bytes):
            made, memory = [*made, change], result
    if memory and not trials.any_fits:
        trials.simulate([*made, _more_ranks(trials.job.world_size, memory, trials.limit)])


def _changes(run: DryRun) -> Iterator[_Change]:
    assert run.layout is not None
    if run.inactive:
        yield _Change("train-mode", "call model.train(), so that checkpointing acts", _train)
    elif not run.checkpointing.checkpointed:
        also = ", and call model.train()" if run.is_in_eval else ""
        change = _to_model("checkpointing", f"checkpoint each layer{also}", enable_checkpointing)
        yield replace(change, apply=lambda job: _train(change.apply(job))) if also else change
    if paths := _finer_units(run.layout):
        classes = ", ".join(sorted({run.layout.modules[path] for path in paths}))
        yield _to_model(
            "finer-units",
            f"make {len(paths)} more units ({classes})",
            lambda model: add_units(
                {each for path, each in model.named_modules() if path in paths}
            ),
        )
    if any(_computes_in_fp32(run.layout)):
        yield _to_model("bf16", "compute in bf16", lambda _: compute_in(torch.bfloat16))


def _to_model(name: str, text: str, change: Callable[[nn.Module], object]) -> _Change:
    return _Change(
        name, text, lambda job: replace(job, scenario=with_model_changed(job.scenario, change))
    )


def _train(job: DryRunSetup) -> DryRunSetup:
    return replace(job, train_mode=True)


def _computes_in_fp32(layout: Layout) -> Iterator[bool]:
    for unit in layout.units:
        stored = layout.parameters[unit.parameters[0]].dtype
        yield (unit.settings.param_dtype or stored) in ("float32", "float64")


def _more_ranks(world_size: int, memory: Memory, limit: int) -> _Change:
    """The first doubling at which the sharded parts should leave room for the rest."""
    peak = memory.running
    sharded = sum(peak.parts[part] for part in ("parameters", "gradients", "optimizer", "other"))
    room = 0.95 * limit - (peak.total - sharded)
    factor = 2
    while room > 0 and sharded / factor > room and factor < _MOST_GROWTH:
        factor *= 2
    ranks = world_size * factor
    return _Change("more-ranks", f"use {ranks} ranks", lambda job: replace(job, world_size=ranks))


def _finer_units(layout: Layout) -> set[str]:
    """The layers, if they are not units yet; otherwise the large parts of each unit."""
    wrapped = unit_paths(layout)
    layers = layout.layers
    paths = layers - wrapped or _large_parts(layout, wrapped | layers)
    split = (owners_of(parameter, paths | wrapped) for parameter in layout.parameters.values())
    return paths - {path for owners in split if len(owners) > 1 for path in owners}


def _large_parts(layout: Layout, wrapped: set[str]) -> set[str]:
    # A module around another unit, or one that is never called, is looked into instead.
    around = {path for unit in wrapped for path in enclosing(unit)}
    around |= {path for path, kind in layout.modules.items() if kind in NEVER_CALLED}
    sizes: Counter[tuple[str, str | None]] = Counter()
    for parameter in layout.parameters.values():
        owner, part = min(owners_of(parameter, wrapped)), None
        for path in enclosing(parameter.name):
            if path == owner:
                break
            part = part if path in around else path
        sizes[owner, None] += parameter.numel
        sizes[owner, part] += parameter.numel if part else 0
    return {
        part
        for (owner, part), size in sizes.items()
        if part and size >= _WORTH_A_UNIT * sizes[owner, None]
    }
