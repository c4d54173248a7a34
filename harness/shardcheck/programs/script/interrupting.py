"""The launches of `--resume`. The first keeps its files as they were at a save, and goes on."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

from shardcheck.data.checkpoints import Interrupted, RatesAhead
from shardcheck.data.progress import Request
from shardcheck.launch.groups import cpu_group
from shardcheck.programs.script.running import RunningScript
from shardcheck.record.forecast import rates_ahead
from shardcheck.record.probes.schedule import SchedulerProbe
from shardcheck.record.stopping import MOST_SKIPPED_STEPS, StopAfter, StopPolicy

PATIENCE_SECONDS = 30.0
"""How long a script that has not saved by its last compared step may take to do so."""


class UntilPastASave(StopPolicy):
    """Ends the rank `steps` steps after its last save within `steps` steps, or its first one.

    No epoch is cut short: the second launch may work out its place from their lengths.
    """

    def __init__(self, script: RunningScript) -> None:
        self._script, self._steps = script, script.steps
        self._taken = self._seen_files = 0
        self._kept_after: int | None = None
        self._give_up_at = float("inf")
        self._has_given_up = False
        # If the script ends right after its only save, its last files are the ones to resume from.
        script.recorder.rank.emit(Interrupted(0, script.overlay.folder))

    def request(self) -> Request:
        return "save" if self._taken == self._steps and self._kept_after is None else "go on"

    def is_due(self, taken: int, skipped: int) -> bool:
        if self._kept_after is None:
            return self._has_given_up or skipped > MOST_SKIPPED_STEPS
        return taken >= self._kept_after + self._steps and taken > self._steps

    def after_update(self, taken: int, skipped: int) -> None:
        """A collective. Each rank has finished the saves of the step before, and begun no other."""
        if taken == self._taken:
            return
        self._taken = taken
        if taken == self._steps:
            self.may_reach_the_end = True
            self._give_up_at = time.monotonic() + PATIENCE_SECONDS
        files, self._seen_files = self._seen_files, self._script.saves.files_with_tensors
        has_saved, self._has_given_up = _on_any_rank(
            self._seen_files > files, time.monotonic() > self._give_up_at
        )
        if has_saved and (self._kept_after is None or taken <= self._steps + 1):
            self._kept_after = taken - 1
            self._keep_files(taken - 1 + skipped)
            _look_ahead(self._script)

    def _keep_files(self, step: int) -> None:
        rank = self._script.recorder.rank
        if rank.index == 0:
            folder = Path(rank.scratch).resolve() / f"after-step-{step}"
            self._script.overlay.copy_layer(str(folder))
            rank.emit(Interrupted(step, str(folder)))
        dist.barrier(cpu_group())


class AfterResuming(StopAfter):
    """Ends the second launch after the compared steps."""

    def __init__(self, script: RunningScript) -> None:
        super().__init__(script.steps)
        self._script: RunningScript | None = script

    def after_update(self, taken: int, skipped: int) -> None:
        if self._script:
            _look_ahead(self._script)
            self._script, self.may_reach_the_end = None, True


def _look_ahead(script: RunningScript) -> None:
    """Both launches do so after the first update that follows the save."""
    if script.recorder.rank.index == 0 and (probe := script.recorder.probe(SchedulerProbe)):
        script.recorder.rank.emit(RatesAhead([rates_ahead(each) for each in probe.schedulers]))


def _on_any_rank(*flags: bool) -> list[bool]:
    counts = torch.tensor(flags, dtype=torch.int64, device="cpu")
    dist.all_reduce(counts, group=cpu_group())
    return [count > 0 for count in counts.tolist()]
