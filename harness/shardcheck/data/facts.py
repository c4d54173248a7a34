"""What the probes saw. A fact is evidence; whether it is a fault is for the judge to say.

Parameters and buffers are named by their FQN in the unwrapped model, and modules by their path.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from shardcheck.data.finding import Location
from shardcheck.data.layout import is_within


@dataclass(frozen=True)
class Wrapped:
    """The first call of `fully_shard` or FullyShardedDataParallel."""

    location: Location | None
    by_accelerate: bool


@dataclass(frozen=True)
class ShardedLate:
    """`fully_shard` raised for the module at `path` within an earlier unit of class `parent`."""

    path: str
    parent: str
    location: Location | None


@dataclass(frozen=True)
class MixedUnit:
    """FSDP1 raised as it flattened parameters that are not alike. The fewer kind is named."""

    names: tuple[str, ...]
    kinds: tuple[str, str]
    """Theirs and the others': two dtypes, or "frozen" and "trainable"."""
    location: Location | None


@dataclass(frozen=True)
class OptimizerSeen:
    """An optimizer that took a step, and what it holds."""

    kind: str
    built_at: Location | None
    built_before_fsdp: bool
    settings: Mapping[str, Mapping[str, object]]
    """The hyperparameters of each of the model's parameters that it holds."""
    orphans: int
    """How many of its tensors are not the model's and have no gradient, as after FSDP replaced
    the parameters that it was built from."""


@dataclass(frozen=True)
class Unfilled:
    """Tensors that still held uninitialised memory at the first forward."""

    names: tuple[str, ...]
    emptied_at: Location | None
    may_be_scratch: bool = False
    """Buffers that were made empty on purpose, as a cache is. The model may fill them itself."""


@dataclass(frozen=True)
class RanksOwnBuffers:
    """Buffers that a rank may compute for itself, as it does the labels of a contrastive loss."""

    names: frozenset[str]


@dataclass(frozen=True)
class DrawnBuffers:
    """Buffers that were made from random numbers. They differ by rank only if the seeds do."""

    names: frozenset[str]


@dataclass(frozen=True)
class UnevenlyWritten:
    """Sharded weights whose whole copies differed between rank 0 and `rank`, and had been written
    to more often on one of the two."""

    names: tuple[str, ...]
    rank: int


@dataclass(frozen=True)
class Untied:
    """Tied parameters that were one tensor before wrapping, and are now several."""

    names: tuple[str, ...]
    emptied_at: Location | None
    """The call of `to_empty`, if that is what untied them."""
    by_to_empty: bool


@dataclass(frozen=True)
class Bypassed:
    """Parameters that were used while still sharded, outside the forward of their unit."""

    names: tuple[str, ...]
    location: Location | None
    crashed_there: bool
    was_called: bool = False
    """Their module was called, past its unit. If not, the program read them directly."""
    is_in_another_unit: bool = False
    """The forward of some unit was running."""


@dataclass(frozen=True)
class StaleGather:
    """A unit is called with these weights still gathered, though their shards have changed."""

    names: tuple[str, ...]
    gathered_at: Location | None
    location: Location | None


@dataclass(frozen=True)
class OutputModified:
    """A unit returned a view, which was changed in place before backward."""

    module: str
    location: Location | None


@dataclass(frozen=True)
class Unfrozen:
    """Parameters that were frozen at the first forward, and require a gradient from `step` on."""

    names: tuple[str, ...]
    step: int


@dataclass(frozen=True)
class Checkpointing:
    """The use of activation checkpointing in one training pass. Only outermost modules are listed.

    transformers, among others, silently skips checkpointing for a module in eval mode.
    """

    in_eval_mode: tuple[str, ...] = ()
    """Modules that ran in eval mode, with an attribute that looks like a checkpointing switch."""
    checkpointed: tuple[str, ...] = ()
    """Modules that ran inside a checkpoint."""

    @property
    def suspects(self) -> tuple[str, ...]:
        """The modules that seem to ask for checkpointing, and did not get it."""
        return tuple(path for path in self.in_eval_mode if not self._covers(path))

    def inactive(self, in_train_mode: "Checkpointing") -> tuple[str, ...]:
        """The suspects that the same program does checkpoint when they are in train mode."""
        return tuple(path for path in self.suspects if in_train_mode._covers(path))

    def _covers(self, module: str) -> bool:
        """Whether this module, one around it or one inside it was checkpointed."""
        return any(is_within(path, module) or is_within(module, path) for path in self.checkpointed)


@dataclass(frozen=True)
class CheckpointedWithoutGradient:
    """Modules that ran inside a reentrant checkpoint which backward never came back to."""

    modules: tuple[str, ...]
    location: Location | None


@dataclass(frozen=True)
class Recomputed:
    """Checkpointed modules whose forward ran again during backward."""

    modules: tuple[str, ...]
    drew_random_numbers: bool
    location: Location | None


@dataclass(frozen=True)
class LossyCast:
    """Mixed precision rounded a buffer or a forward input that may need fp32."""

    source: str
    """The buffer's FQN, or the path of the module whose input was cast."""
    is_buffer: bool
    dtype: str
    use: str | None
    """"angle" or "index"; None for whole numbers whose use was not seen."""
    error: float
    location: Location | None


@dataclass(frozen=True)
class RoundedAwayUpdates:
    """How many updates of 16-bit parameters have had no effect so far, on one rank."""

    counts: Mapping[str, tuple[int, int]]
    """By FQN: the elements that have had a gradient, and how many of those have never moved."""


@dataclass(frozen=True)
class ParamsWithGrad:
    """Parameters to which autograd gave a gradient on some rank of the reference."""

    names: frozenset[str]
    uneven: frozenset[str]
    """The parameters that, in some backward, got a gradient on only some ranks."""


@dataclass(frozen=True)
class Unmirrored:
    """Something that the reference cannot follow, so that comparing with it proves nothing."""

    reason: str
    runs_differ: bool = False
    """The runs were seen to differ, which may be due to that or to a fault."""


@dataclass(frozen=True)
class Redrawn:
    """Tensors that are made from random numbers, of which a shard gets others than the whole."""

    point: str
    """The point of comparison, at which the reference takes them over."""
    names: tuple[str, ...]
    location: Location | None


@dataclass(frozen=True)
class FaintUpdates:
    """Parameters with a gradient whose updates have so far been too small to tell from rounding."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class ShardsAdded:
    """The program has summed different parts of a tensor over the ranks, element by element."""

    location: Location | None


@dataclass(frozen=True)
class ReplicasCounted:
    """The program's sum of its shards' squares is this many `times` the gradient's squared norm."""

    times: int
    location: Location | None


@dataclass(frozen=True)
class Rates:
    """The learning rates with which an optimizer took a step."""

    step: int
    by_name: Mapping[str, float]
    are_below_base: bool
    """Whether a scheduler holds some rate below the one that the optimizer was built with."""


@dataclass(frozen=True)
class PretendGpu:
    """The rank has no GPU, and shows the program its CPU as one."""


@dataclass(frozen=True)
class OutOfStep:
    """The reference came to another point of comparison than the FSDP run did."""


@dataclass(frozen=True)
class StepCollectives:
    """FSDP's collectives in one training step. Those of evaluation are left out."""

    calls: tuple[tuple[str, int], ...]
    """The kind of each collective, and its bytes."""


@dataclass(frozen=True)
class Compiled:
    """`torch.compile` handed one graph to this back end."""

    backend: str


@dataclass(frozen=True)
class Note:
    """Something for the report to say."""

    text: str


@dataclass(frozen=True)
class Shrunk:
    """`--shrink` gave the script a tiny model or config, which its other code may not fit."""


@dataclass(frozen=True)
class FirstSamples:
    """The indices of the first batch that a rank's first `DataLoader` gave."""

    dataset_size: int
    digest: int
    location: Location | None


@dataclass(frozen=True)
class BlankOptimizer:
    """An optimizer has no moments at a step that should not be its first."""

    was_restored: bool
    """If true, a trained model was loaded without the optimizer's state. If false, reading the
    state made the optimizer take a dummy step, as `get_optimizer_state_dict` does."""
    location: Location | None
