"""The run in which a tensor-parallel model is compared with its unsharded twin."""

from dataclasses import dataclass

from shardcheck.integrations.hooks import Configuring, when_configuring
from shardcheck.launch.rank import Rank
from shardcheck.oracles.twin.watch import TwinWatch
from shardcheck.programs.program import Run, adapt_fsdp_to
from shardcheck.record.oracle import Oracle
from shardcheck.record.recorder import Recorder
from shardcheck.record.stopping import StopAfter


@dataclass(frozen=True)
class TwinRun(Run):
    """Ends with the step in which the model first trains. See [Note: The unsharded twin]."""

    def __call__(self, rank: Rank) -> None:
        adapt_fsdp_to(rank.placement)
        when_configuring.apply(Configuring(rank.emit, self.change))
        watch = TwinWatch(rank.emit)

        class StopOnceCompared(Oracle):
            def before_backward(self) -> None:
                if watch.has_compared:
                    recorder.stop_policy = StopAfter(1)

        recorder = Recorder(rank, [StopOnceCompared()], ())
        with watch.set_up:
            self.program.run(recorder)
        recorder.finish()
