"""A `Scenario` as a program: whole, on the joined batch, or broken by a checkpoint."""

import dataclasses
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardcheck.errors import BadInput
from shardcheck.launch.device import device
from shardcheck.parallel import batch_numbers
from shardcheck.programs.scenario import checkpoints
from shardcheck.programs.scenario.loop import batch_generator, build_loop, draw_batch, take_step
from shardcheck.programs.size_limit import guard_new_models, size_limit
from shardcheck.record.randomness import RandomState
from shardcheck.record.recorder import Recorder
from shardcheck.record.stopping import StopAfter
from shardcheck.record.trees import zip_tensors
from shardcheck.scenario import Loop, Resume, Scenario


@dataclass(frozen=True)
class ScenarioProgram:
    scenario: Scenario
    probes = ()

    def run(self, recorder: Recorder) -> None:
        loop = _build(self.scenario, recorder)
        _train(self.scenario, loop, recorder, self.scenario.steps)


@dataclass(frozen=True)
class FirstStep(ScenarioProgram):
    """One step in eval mode, where dropout and batch statistics cannot tell batches apart."""

    joined: bool

    def run(self, recorder: Recorder) -> None:
        loop = _build(self.scenario, recorder)
        loop.model.eval()
        loop.model.train = lambda mode=True: loop.model
        if self.joined:
            # Ranks that all see the same batch compute what one process would.
            sources = list(
                map(batch_generator, sorted(set(batch_numbers(recorder.rank.world_size))))
            )
            join = self.scenario.joined if callable(self.scenario.joined) else _concatenate
            loop.next_batch = lambda: join([draw_batch(self.scenario, each) for each in sources])
        recorder.stop_policy = StopAfter(1)
        _train(self.scenario, loop, recorder, self.scenario.steps)


@dataclass(frozen=True)
class _Interrupted(ScenarioProgram):
    resume: Resume
    folder: Path


class UntilSaved(_Interrupted):
    def run(self, recorder: Recorder) -> None:
        generator = batch_generator(recorder.rank.index)
        loop = _build(self.scenario, recorder, generator)
        _train(self.scenario, loop, recorder, self.resume.after or 0)
        streams = generator.get_state().numpy(), RandomState.capture()
        _streams_file(self.folder, recorder).write_bytes(pickle.dumps(streams))
        (self.resume.save or checkpoints.save)(loop, self.folder)


class Restored(_Interrupted):
    def run(self, recorder: Recorder) -> None:
        generator = batch_generator(recorder.rank.index)
        loop = _build(self.scenario, recorder, generator)
        loop.index = self.resume.after or 0
        (self.resume.load or checkpoints.load)(loop, self.folder)
        batches, random_state = pickle.loads(_streams_file(self.folder, recorder).read_bytes())
        generator.set_state(torch.from_numpy(batches))
        random_state.restore()
        _train(self.scenario, loop, recorder, self.scenario.steps)


def resume_of(scenario: Scenario) -> Resume | None:
    if not scenario.resume:
        return None
    resume = scenario.resume if isinstance(scenario.resume, Resume) else Resume()
    after = scenario.steps // 2 if resume.after is None else resume.after
    if not 0 <= after < scenario.steps:
        raise BadInput(
            f"The scenario saves after {after} of its {scenario.steps} steps.",
            "save earlier, so that there is a step left to compare.",
        )
    return dataclasses.replace(resume, after=after)


def _build(scenario: Scenario, recorder: Recorder, source: torch.Generator | None = None) -> Loop:
    fix = "build a tiny model of the same shape; `shardcheck memory` takes one at full size."
    guard_new_models(size_limit(device(), recorder.rank.world_size, fix, recorder.rank.end))
    return build_loop(scenario, recorder.rank.index, generator=source, on_model=recorder.name_after)


def _train(scenario: Scenario, loop: Loop, recorder: Recorder, until: int) -> None:
    recorder.watch_model(loop.model)
    while loop.index < until:
        take_step(scenario, loop)
        recorder.close_step()


def _streams_file(folder: Path, recorder: Recorder) -> Path:
    return folder.with_name(f"streams-{recorder.rank.index}")


def _concatenate(batches: Sequence[Any]) -> Any:
    try:
        return zip_tensors(lambda tensors: torch.cat(list(tensors)), batches)
    except (RuntimeError, ValueError) as error:
        raise BadInput(
            f"The ranks' batches cannot be joined along their first dimension: {error}",
            "pass `joined=` a function that makes one batch from the list of all ranks' batches.",
        ) from None
