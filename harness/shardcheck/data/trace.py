"""What is recorded of one run: a few numbers for each parameter, step and rank."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar

from shardcheck.data.events import Ending, RankLog
from shardcheck.data.facts import Checkpointing
from shardcheck.data.layout import Layout
from shardcheck.data.topology import Topology

Fact = TypeVar("Fact")
Point = Literal["start", "backward", "step", "update"]
"""Where the runs are compared: the first weights, the gradients after backward and as the
optimizer gets them, and the weights after the step."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One rank's part of a tensor. Equal regions on two ranks are replicas."""

    region: Hashable
    digest: int
    norm: float
    values: bytes
    """A few evenly spaced elements, as doubles."""


@dataclass(frozen=True)
class Start:
    layout: Layout
    weights: Mapping[str, Sample]
    buffers: Mapping[str, Sample]
    random_state: int
    batch: int | None = None
    """The number of this rank's batch; by default its own."""


@dataclass(frozen=True)
class Step:
    loss: float
    loss_noise: float
    """The relative error that rounding alone could give it."""
    inputs: int | None
    """A digest of what the model was called with."""
    skipped: bool
    """By a loss scaler."""
    reduced: Mapping[str, float]
    """The norm of each local gradient after backward."""
    applied: Mapping[str, float]
    """The same, as the optimizer got it."""
    moved: Mapping[str, float]
    weights: Mapping[str, Sample]
    changed_buffers: frozenset[str]


@dataclass(frozen=True, slots=True)
class Difference:
    """How the FSDP run's tensor differs from the reference's, in Euclidean norms."""

    distance: float
    tolerance: float
    size: float
    """Of the reference's gradient, update or first weights."""
    ratio: float
    """The multiple of the reference's tensor that comes closest."""
    residual: float
    """The distance that this multiple leaves."""

    @property
    def is_noise(self) -> bool:
        return self.distance <= self.tolerance

    @property
    def in_tolerances(self) -> float:
        return self.distance / self.tolerance if self.tolerance > 0 else float("inf")


@dataclass(frozen=True)
class Comparison:
    point: Point
    step: int
    compared: int
    differences: Mapping[str, Difference] = field(default_factory=dict)
    """Only the tensors that are not identical."""


class Trace:
    def __init__(self, ranks: Sequence[RankLog]) -> None:
        self.ranks = ranks

    def of_rank(self, rank: int, kind: type[Fact]) -> list[Fact]:
        return [event for event in self.ranks[rank].events if isinstance(event, kind)]

    def each(self, kind: type[Fact]) -> Iterator[Fact]:
        for rank in range(len(self.ranks)):
            yield from self.of_rank(rank, kind)

    def first(self, kind: type[Fact]) -> Fact | None:
        return next(self.each(kind), None)

    @cached_property
    def layout(self) -> Layout:
        """As it was at the last step: what a program wraps after that is not what it trained."""
        for log in self.ranks:
            latest = trained = None
            for event in log.events:
                if isinstance(event, Start):
                    latest = event.layout
                elif isinstance(event, Step):
                    trained = latest
            if layout := trained or latest:
                return layout
        return Layout()

    @cached_property
    def steps(self) -> list[tuple[Step, ...]]:
        """The steps that every rank completed."""
        by_rank = (self.of_rank(rank, Step) for rank in range(len(self.ranks)))
        return list(zip(*by_rank, strict=False))

    @cached_property
    def checkpointing(self) -> Checkpointing:
        """Of all ranks and passes."""
        in_eval_mode: dict[str, None] = {}
        checkpointed: dict[str, None] = {}
        for fact in self.each(Checkpointing):
            in_eval_mode.update(dict.fromkeys(fact.in_eval_mode))
            checkpointed.update(dict.fromkeys(fact.checkpointed))
        return Checkpointing(tuple(in_eval_mode), tuple(checkpointed))

    @cached_property
    def topology(self) -> Topology:
        """Without regions: they can change from step to step, so each `Sample` has its own."""
        batches = list(range(len(self.ranks)))
        for rank in range(len(self.ranks)):
            for start in self.of_rank(rank, Start):
                if start.batch is not None:
                    batches[rank] = start.batch
        return Topology(batches)

    @cached_property
    def losses(self) -> list[float]:
        """The mean over the batches of each step."""
        chosen = self.topology.data_parallel_ranks
        return [sum(ranks[rank].loss for rank in chosen) / len(chosen) for ranks in self.steps]

    @property
    def endings(self) -> list[Ending]:
        return [log.ending or Ending("stopped") for log in self.ranks]

    @property
    def finished(self) -> bool:
        return all(ending.kind == "finished" for ending in self.endings)
