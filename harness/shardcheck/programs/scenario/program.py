"""The programs made from a `Scenario`: all its steps, the first step, and a resume's halves."""

import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.errors import BadInput
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.launch.device import device
from shardcheck.launch.rank import seed_everything
from shardcheck.parallel import current_topology
from shardcheck.parallel.meshes import tensor_parallel_ranks
from shardcheck.patching import converting, patch, returning
from shardcheck.programs.program import pretend_gpu
from shardcheck.programs.scenario import checkpoints
from shardcheck.programs.scenario.loop import batch_generator, build_loop, draw_batch, take_step
from shardcheck.programs.size_limit import SizeLimit, guard_new_models
from shardcheck.record.inventory import Inventory
from shardcheck.record.probes.probe import Probe
from shardcheck.record.probes.training_state import TrainingStateProbe
from shardcheck.record.randomness import RandomState
from shardcheck.record.recorder import Recorder
from shardcheck.record.stopping import StopAfter
from shardcheck.record.trees import zip_tensors
from shardcheck.scenario import Loop, Resume, Scenario


@dataclass(frozen=True)
class ScenarioProgram:
    """Trains for all of the scenario's steps."""

    scenario: Scenario
    probes_in_reference = ()

    @property
    def probes(self) -> tuple[type[Probe], ...]:
        return (TrainingStateProbe,) if self.scenario.resume else ()

    def run(self, recorder: Recorder) -> None:
        self._train(self._build(recorder), recorder, self.scenario.steps)

    def _build(self, recorder: Recorder, generator: torch.Generator | None = None) -> Loop:
        fix = "build a tiny model of the same shape; `shardcheck memory` takes one at full size."
        guard_new_models(SizeLimit(recorder.rank, lambda: fix))
        if not recorder.rank.placement.gpus:
            place = DeviceMap(device(), functools.cache(recorder.note))
            pretend_gpu(recorder.rank, place)
            patch(dist, "new_group", converting(2, "backend", returning("gloo")))
        rank, seed = recorder.rank.index, torch.initial_seed()
        generator = generator or batch_generator(rank)
        loop = build_loop(self.scenario, rank, generator=generator, on_model=recorder.name_after)
        model = Inventory({"": loop.model})
        handles = (parameter.handle for parameter in model.parameters.values())
        if len(group := tensor_parallel_ranks(model.units, handles)) > 1:
            # They share their activations, and so need the same batches and dropout masks.
            generator.set_state(batch_generator(min(group)).get_state())
            if torch.initial_seed() == seed:  # The scenario has not chosen a seed of its own.
                seed_everything(seed - rank + min(group))
        return loop

    def _train(self, loop: Loop, recorder: Recorder, until: int) -> None:
        recorder.watch_model(loop.model)
        while loop.index < until:
            take_step(self.scenario, loop)
            recorder.close_step()


@dataclass(frozen=True)
class FirstStep(ScenarioProgram):
    """One step in eval mode, where dropout and batch statistics cannot tell batches apart."""

    joined: bool
    """Whether every rank trains on the concatenation of all the ranks' batches."""

    def run(self, recorder: Recorder) -> None:
        loop = self._build(recorder)
        loop.model.eval()
        loop.model.train = lambda mode=True: loop.model
        if self.joined:
            # Ranks that all see the same batch compute what one process would.
            sources = [batch_generator(rank) for rank in current_topology().data_parallel_ranks]
            join = self.scenario.joined if callable(self.scenario.joined) else _concatenate
            loop.next_batch = lambda: join([draw_batch(self.scenario, each) for each in sources])
        recorder.stop_policy = StopAfter(1)
        self._train(loop, recorder, self.scenario.steps)


@dataclass(frozen=True)
class _Interrupted(ScenarioProgram):
    """One half of a run that is interrupted by a checkpoint in `folder`."""

    resume: Resume
    folder: Path

    def _rng_file(self, recorder: Recorder) -> Path:
        """Where shardcheck keeps a rank's RNG states, so that the user's `save` need not."""
        return self.folder.with_name(f"streams-{recorder.rank.index}")


class UntilSaved(_Interrupted):
    """Trains for `resume.after` steps, and saves a checkpoint."""

    def run(self, recorder: Recorder) -> None:
        generator = batch_generator(recorder.rank.index)
        loop = self._build(recorder, generator)
        self._train(loop, recorder, self.resume.after or 0)
        rng_states = generator.get_state().numpy(), RandomState.capture()
        self._rng_file(recorder).write_bytes(pickle.dumps(rng_states))
        (self.resume.save or checkpoints.save)(loop, self.folder)


class Restored(_Interrupted):
    """Loads the checkpoint into a new model, and trains for the remaining steps."""

    def run(self, recorder: Recorder) -> None:
        generator = batch_generator(recorder.rank.index)
        loop = self._build(recorder, generator)
        loop.index = self.resume.after or 0
        (self.resume.load or checkpoints.load)(loop, self.folder)
        batch_state, global_state = pickle.loads(self._rng_file(recorder).read_bytes())
        generator.set_state(torch.from_numpy(batch_state))
        global_state.restore()
        self._train(loop, recorder, self.scenario.steps)


def resume_of(scenario: Scenario) -> Resume | None:
    """The scenario's `resume` with its defaults filled in, or None if it asks for no resume."""
    if not scenario.resume:
        return None
    resume = scenario.resume if isinstance(scenario.resume, Resume) else Resume()
    after = scenario.steps // 2 if resume.after is None else resume.after
    if not 0 <= after < scenario.steps:
        raise BadInput(
            f"The scenario saves after {after} of its {scenario.steps} steps.",
            "save earlier, so that there is a step left to compare.",
        )
    return replace(resume, after=after)


def _concatenate(batches: Sequence[Any]) -> Any:
    try:
        return zip_tensors(lambda tensors: torch.cat(list(tensors)), batches)
    except (RuntimeError, ValueError) as error:
        raise BadInput(
            f"The ranks' batches cannot be joined along their first dimension: {error}",
            "pass `joined=` a function that makes one batch from the list of all ranks' batches.",
        ) from None
