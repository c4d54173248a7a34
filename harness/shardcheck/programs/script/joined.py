"""The two runs of `--joined`. See [Note: The joined batch of a script]."""

from dataclasses import dataclass
from pathlib import Path

from shardcheck.launch.rank import Rank
from shardcheck.oracles.joined.first_step import OneProcess, RankOfMany
from shardcheck.programs.program import Run, adapt_fsdp_to
from shardcheck.record.oracle import Oracle
from shardcheck.record.recorder import Recorder


@dataclass(frozen=True, kw_only=True)
class JoinedRun(Run):
    files: tuple[Path, ...]
    """One for each rank of the job."""
    is_one_process: bool = False

    def __call__(self, rank: Rank) -> None:
        adapt_fsdp_to(rank.placement)
        oracle: Oracle
        if self.is_one_process:
            oracle = OneProcess(rank, self.files)
        else:
            oracle = RankOfMany(rank, self.files[rank.index])
        recorder = Recorder(rank, [oracle], ())
        self.program.run(recorder)
        recorder.finish()
