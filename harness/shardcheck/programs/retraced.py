"""Runs a program again, and has it leave a trail. See [Note: The trail]."""

from dataclasses import dataclass

from shardcheck.oracles.trail.calls import CallProbe
from shardcheck.oracles.trail.uses import UseWatch
from shardcheck.oracles.trail.values import ValueProbe
from shardcheck.programs.program import Program
from shardcheck.record.probes.probe import Probe
from shardcheck.record.recorder import Recorder


@dataclass(frozen=True)
class Retraced:
    """The program, up to the end of one step of one of its models."""

    program: Program
    model: int
    step: int

    @property
    def probes(self) -> tuple[type[Probe], ...]:
        return (*self.program.probes, CallProbe)

    @property
    def probes_in_reference(self) -> tuple[type[Probe], ...]:
        return (*self.program.probes_in_reference, CallProbe)

    def run(self, recorder: Recorder) -> None:
        uses = UseWatch(recorder.rank)
        steps = range(self.step - 1, self.step + 1)
        recorder.add_probe(ValueProbe).watch(recorder.rank, uses, self.model, steps)
        with uses:
            self.program.run(recorder)
