"""The task that replays the tapes of a run. See [Note: The tape]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardcheck.data.gradients import NotTaped, UpdatesNotReplayed
from shardcheck.launch.rank import Rank
from shardcheck.oracles.tape.differentiation import replay_step
from shardcheck.oracles.tape.graph import CannotFollow, StepTape
from shardcheck.oracles.tape.updates import WholeOptimizers, act_as_one_rank
from shardcheck.programs.script.files.protect import protect_files


@dataclass(frozen=True)
class ReplayTapes:
    """A task for `run_ranks`. It has processes of its own, since autograd may start CUDA."""

    files: Mapping[int, Sequence[str]]
    """For each step, the file of each rank."""
    processes: int
    """How many share the steps out. Under torchrun every worker starts one, and the rest idle."""

    def __call__(self, rank: Rank) -> None:
        optimizers = None
        can_update = True
        share = math.ceil(len(self.files) / self.processes)
        for step, files in list(self.files.items())[rank.index * share :][:share]:
            with rank.own_code():
                tapes = [StepTape.load(Path(file)) for file in files]
                for file in files:
                    Path(file).unlink()
                try:
                    rank.emit(replay_step(step, tapes))
                except CannotFollow as reason:
                    rank.emit(NotTaped(str(reason)))
                if not (can_update and any(tape.optimizers for tape in tapes)):
                    continue
                optimizers = optimizers or _whole_optimizers(rank)
                try:
                    rank.emit(optimizers.compare(step, tapes))
                except CannotFollow as reason:
                    rank.emit(UpdatesNotReplayed(str(reason)))
                    can_update = False


def _whole_optimizers(rank: Rank) -> WholeOptimizers:
    protect_files(rank.scratch / "files", rank.scratch.parent.parent)  # An optimizer is user code.
    act_as_one_rank()
    return WholeOptimizers()
