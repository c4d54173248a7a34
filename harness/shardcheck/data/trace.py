"""What is recorded of one run: a few numbers for each parameter, step and rank."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Literal, TypeVar

from shardcheck.data.events import Ending, RankLog
from shardcheck.data.facts import Checkpointing, PretendGpu, Shrunk, Unmirrored
from shardcheck.data.layout import Layout
from shardcheck.data.progress import NextModel, WindingDown
from shardcheck.data.topology import Topology

Fact = TypeVar("Fact")
"""The class of any event in a rank's log: one of `facts.py`, `Start`, `Step` or `Comparison`."""
Point = Literal["start", "backward", "step", "update"]
"""Where the runs are compared: the first weights, the gradients after backward and as the
optimizer gets them, and the weights after the step."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A summary of one rank's part of a tensor."""

    region: Hashable
    """Which part it is. Two ranks with equal regions are replicas."""
    digest: int
    """A checksum of all its bytes."""
    norm: float
    values: bytes
    """A few evenly spaced elements, as doubles."""


@dataclass(frozen=True)
class Start:
    """One rank's model as the recorder first saw it. A rank may log several."""

    layout: Layout
    weights: Mapping[str, Sample]
    buffers: Mapping[str, Sample]
    batch: int | None = None
    """Ranks with the same number train on the same batch. None stands for the rank's own index."""


@dataclass(frozen=True)
class Step:
    """One optimizer step on one rank. The mappings are by FQN, and describe the local shards."""

    loss: float
    loss_noise: float
    """The relative error that rounding alone could give the loss."""
    inputs: int | None
    """A digest of what the model was called with."""
    skipped: bool
    """A loss scaler skipped the step."""
    reduced: Mapping[str, float]
    """The norm of each gradient after backward."""
    applied: Mapping[str, float]
    """The norm of each gradient as the optimizer got it, after any unscaling and clipping."""
    moved: Mapping[str, float]
    """The norm of each parameter's update."""
    weights: Mapping[str, Sample]
    """The parameters after the step."""
    changed_buffers: frozenset[str]
    has_scalar_loss: bool = True
    """If not, `loss` is the mean of what backward was called on, such as a stage's output."""


@dataclass(frozen=True, slots=True)
class Difference:
    """How the FSDP run's tensor differs from the reference's, in Euclidean norms."""

    distance: float
    tolerance: float
    """The largest distance that rounding explains."""
    size: float
    """The norm of the reference's gradient, update or first weights."""
    ratio: float
    """The multiple of the reference's tensor that comes closest."""
    residual: float
    """The distance from that multiple."""

    @property
    def is_noise(self) -> bool:
        return self.distance <= self.tolerance

    @property
    def in_tolerances(self) -> float:
        return self.distance / self.tolerance if self.tolerance > 0 else float("inf")


@dataclass(frozen=True)
class Comparison:
    """The result of comparing the two runs at one point of one step."""

    point: Point
    step: int
    compared: int
    """The number of tensors that were compared."""
    differences: Mapping[str, Difference] = field(default_factory=dict)
    """Only the tensors that are not identical."""


class Trace:
    """The logs of all the ranks of one run, up to its last compared step."""

    def __init__(self, ranks: Sequence[RankLog], last_step: float | None = None) -> None:
        """By default the last step is the one after which the script began to wind down."""
        self._logs, self.world_size = ranks, len(ranks)
        marks = (each for log in ranks for each in log.events if isinstance(each, WindingDown))
        mark = next(marks, None)
        self.has_wound_down = mark is not None
        self._last_step = last_step or (mark.after if mark else math.inf)
        self.ranks = [_up_to(self._last_step, log) for log in ranks]

    @cached_property
    def whole(self) -> "Trace":
        """This trace with what happened after the compared steps, while the script wound down."""
        return self if self._last_step == math.inf else Trace(self._logs, math.inf)

    def through(self, step: int) -> "Trace":
        """This trace as if the steps up to that one had been asked for."""
        return Trace(self._logs, step)

    def of_model(self, index: int) -> "Trace":
        """The part in which the script trains one of its models. The first has the index 0."""
        return Trace([_of_model(index, log) for log in self._logs])

    @property
    def models(self) -> int:
        return 1 + min(len(self.whole.of_rank(rank, NextModel)) for rank in range(self.world_size))

    def as_finished(self, *facts: object) -> "Trace":
        finished = Ending("finished")
        logs = [replace(log, events=[*log.events, *facts], ending=finished) for log in self._logs]
        return Trace(logs)

    def of_rank(self, rank: int, kind: type[Fact]) -> list[Fact]:
        return [event for event in self.ranks[rank].events if isinstance(event, kind)]

    def each(self, kind: type[Fact]) -> Iterator[Fact]:
        for rank in range(self.world_size):
            yield from self.of_rank(rank, kind)

    def first(self, kind: type[Fact]) -> Fact | None:
        return next(self.each(kind), None)

    @cached_property
    def layout(self) -> Layout:
        """The layout at the last step. A model that is wrapped after that step was not trained.

        The stages of a pipeline each hold a part of it.
        """
        merged = Layout()
        for log in self.ranks:
            latest = trained = None
            for event in log.events:
                if isinstance(event, Start):
                    latest = event.layout
                elif isinstance(event, Step):
                    trained = latest
            if layout := trained or latest:
                merged = merged.merged_with(layout)
        return merged

    def with_regions(self, region_of: Callable[[int, str], Hashable]) -> "Trace":
        """This trace with other replicas: those for whose rank and FQN `region_of` is equal."""

        def moved(rank: int, samples: Mapping[str, Sample]) -> dict[str, Sample]:
            return {n: replace(each, region=region_of(rank, n)) for n, each in samples.items()}

        logs = []
        for rank, log in enumerate(self._logs):
            events = []
            for event in log.events:
                if isinstance(event, Start):
                    event = replace(event, buffers=moved(rank, event.buffers))
                if isinstance(event, Start | Step):
                    event = replace(event, weights=moved(rank, event.weights))
                events.append(event)
            logs.append(replace(log, events=events))
        return Trace(logs, self._last_step)

    @cached_property
    def steps(self) -> list[tuple[Step, ...]]:
        """The steps that every rank completed, each as a tuple by rank."""
        by_rank = (self.of_rank(rank, Step) for rank in range(self.world_size))
        return list(zip(*by_rank, strict=False))

    @property
    def rank_steps(self) -> list[Step]:
        """`steps`, flattened: every rank's record of every completed step."""
        return list(chain.from_iterable(self.steps))

    def step_in_progress(self, rank: int) -> int:
        """The number, from 1, of the step in which a rank that did not finish ended."""
        return len(self.whole.of_rank(rank, Step)) + 1

    @cached_property
    def checkpointing(self) -> Checkpointing:
        """The `Checkpointing` facts of all ranks and passes, merged."""
        in_eval_mode: dict[str, None] = {}
        checkpointed: dict[str, None] = {}
        for fact in self.each(Checkpointing):
            in_eval_mode.update(dict.fromkeys(fact.in_eval_mode))
            checkpointed.update(dict.fromkeys(fact.checkpointed))
        return Checkpointing(tuple(in_eval_mode), tuple(checkpointed))

    @cached_property
    def topology(self) -> Topology:
        """Which ranks share a batch. Regions can change between steps, so they are in `Sample`."""
        batches = list(range(self.world_size))
        for rank in range(self.world_size):
            for start in self.of_rank(rank, Start):
                if start.batch is not None:
                    batches[rank] = start.batch
        return Topology(batches)

    @cached_property
    def losses(self) -> list[float]:
        """The loss of each step, as the mean over the ranks that have one."""
        chosen = ([step for step in ranks if step.has_scalar_loss] or ranks for ranks in self.steps)
        return [sum(step.loss for step in steps) / len(steps) for steps in chosen]

    @property
    def endings(self) -> list[Ending]:
        return [log.ending or Ending("stopped") for log in self.ranks]

    @property
    def finished(self) -> bool:
        return all(ending.kind == "finished" for ending in self.endings)


def _up_to(step: float, log: RankLog) -> RankLog:
    steps = 0
    for index, event in enumerate(log.events):
        steps += isinstance(event, Step)
        if steps == step:
            return replace(log, events=log.events[: index + 1])
    return log


def _of_model(index: int, log: RankLog) -> RankLog:
    """A model's part begins after the last step of the one before, so it includes its set-up."""
    starts, after_last_step = [0], 0
    for position, event in enumerate(log.events):
        if isinstance(event, Step):
            after_last_step = position + 1
        elif isinstance(event, NextModel):
            starts.append(after_last_step)
    start, end = [*starts, len(log.events), len(log.events)][min(index, len(starts)) :][:2]
    lasting = [e for e in log.events[:start] if isinstance(e, PretendGpu | Shrunk | Unmirrored)]
    ending = Ending("finished") if index + 1 < len(starts) else log.ending
    return replace(log, events=[*lasting, *log.events[start:end]], ending=ending)
