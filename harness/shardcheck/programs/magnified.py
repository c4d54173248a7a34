"""Makes a program's clip bite, by magnifying its gradients."""

from dataclasses import dataclass
from typing import Any

import torch

from shardcheck.patching import Function, patch
from shardcheck.programs.program import Program
from shardcheck.record.autograd import in_backward
from shardcheck.record.probes.probe import Probe
from shardcheck.record.recorder import Recorder

# A power of two changes no rounding. With a much larger one, the tape could not tell the factor of
# a clip from a division by a whole number.
_FACTOR = 2.0**14


@dataclass(frozen=True)
class Magnified:
    """The program as if its loss were much larger, which only its gradients show."""

    program: Program
    probes_in_reference = ()

    @property
    def probes(self) -> tuple[type[Probe], ...]:
        return self.program.probes

    def run(self, recorder: Recorder) -> None:
        patch(torch.autograd, "_engine_run_backward", _magnify)
        self.program.run(recorder)


def _magnify(original: Function, roots: Any, seeds: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("accumulate_grad") and not in_backward():
        # A larger seed is a gradient that a later stage of a pipeline has magnified already.
        seeds = tuple(s * _FACTOR if s is not None and s.numel() == 1 else s for s in seeds)
    return original(roots, seeds, *args, **kwargs)
