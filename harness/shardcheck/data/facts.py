"""What the probes saw. A fact is evidence; whether it is a fault is for the judge to say."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardcheck.data.finding import Location
from shardcheck.data.layout import is_within


@dataclass(frozen=True)
class Wrapped:
    """FSDP's first application."""

    location: Location | None
    random_state: int
    on_meta: bool
    by_accelerate: bool


@dataclass(frozen=True)
class ShardedLate:
    """`fully_shard` raised for the module at `path` within an earlier unit of class `parent`."""

    path: str
    parent: str
    location: Location | None


@dataclass(frozen=True)
class OptimizerSeen:
    kind: str
    built_at: Location | None
    built_before_fsdp: bool
    settings: Mapping[str, Mapping[str, object]]
    """The hyperparameters of each of the model's parameters that it holds."""
    orphans: int
    """How many of its tensors are not the model's and have no gradient."""
    loose: Mapping[str, int]
    """A digest of the gradient of each tensor that is not the model's but has one."""


@dataclass(frozen=True)
class Unfilled:
    """Tensors that still held uninitialised memory at the first forward."""

    names: tuple[str, ...]
    emptied_at: Location | None
    may_be_scratch: bool = False
    """Buffers that were made empty on purpose, as a cache is. The model may fill them itself."""


@dataclass(frozen=True)
class Untied:
    """Names of what was once one tensor, and is now several."""

    names: tuple[str, ...]
    emptied_at: Location | None
    """Set if `to_empty` made them several."""
    by_to_empty: bool


@dataclass(frozen=True)
class Bypassed:
    """Parameters that were used while their unit was not gathered."""

    names: tuple[str, ...]
    location: Location | None
    crashed_there: bool


@dataclass(frozen=True)
class OutputModified:
    module: str
    location: Location | None


@dataclass(frozen=True)
class Unfrozen:
    names: tuple[str, ...]
    step: int


@dataclass(frozen=True)
class Checkpointing:
    """The outermost modules of each kind, in one training pass."""

    in_eval_mode: tuple[str, ...] = ()
    """They ran in eval mode, with an attribute that looks like a switch for checkpointing."""
    checkpointed: tuple[str, ...] = ()

    @property
    def suspects(self) -> tuple[str, ...]:
        return tuple(path for path in self.in_eval_mode if not self._reaches(path))

    def inactive(self, in_train_mode: "Checkpointing") -> tuple[str, ...]:
        """The suspects that the same program does checkpoint when they are in train mode."""
        return tuple(filter(in_train_mode._reaches, self.suspects))

    def _reaches(self, module: str) -> bool:
        return any(is_within(path, module) or is_within(module, path) for path in self.checkpointed)


@dataclass(frozen=True)
class CheckpointedWithoutGradient:
    """Modules that ran inside a reentrant checkpoint which backward never came back to."""

    modules: tuple[str, ...]
    location: Location | None


@dataclass(frozen=True)
class Recomputed:
    modules: tuple[str, ...]
    drew_random_numbers: bool
    location: Location | None


@dataclass(frozen=True)
class LossyCast:
    source: str
    is_buffer: bool
    dtype: str
    use: str | None
    """"angle" or "index"; None for whole numbers whose use was not seen."""
    error: float
    location: Location | None


@dataclass(frozen=True)
class RoundedAwayUpdates:
    """For each 16-bit parameter, its elements that have had a gradient, and those of them that
    have never moved."""

    counts: Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class ParamsWithGrad:
    """Parameters to which autograd gave a gradient on some rank of the reference."""

    names: frozenset[str]
    uneven: frozenset[str]
    """Those of them that, in some backward, got one on only some ranks."""


@dataclass(frozen=True)
class Unmirrored:
    """Something that the reference cannot follow, so that comparing with it proves nothing."""

    reason: str


@dataclass(frozen=True)
class OutOfStep:
    """The reference came to another point of comparison than the FSDP run did."""


@dataclass(frozen=True)
class StepCollectives:
    """The units' collectives in one step, each with its bytes. Evaluation is left out."""

    calls: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Note:
    """Something for the report to say."""

    text: str


@dataclass(frozen=True)
class TokensWeighed:
    """Backward passed through a loss whose tokens all weigh the same."""

    count: int
    total_weight: float
    location: Location | None


@dataclass(frozen=True)
class Clipped:
    """By `torch.nn.utils`, which knows nothing of FSDP1."""

    location: Location | None


@dataclass(frozen=True)
class BlankOptimizer:
    """An optimizer has no moments at a step that should not be its first."""

    was_restored: bool
    """It follows a checkpoint of a trained model. If not, it has counted a step with no data."""
    location: Location | None
