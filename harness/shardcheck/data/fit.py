"""The set-ups that `shardcheck fit` compares, and its answer, as plain data."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from shardcheck.data.quantities import format_bytes


@dataclass(frozen=True)
class Choice:
    """One way to shard a job. No field changes the batch or the precision."""

    version: int
    classes: tuple[str, ...]
    """The classes whose modules are units."""
    reshard: bool
    replicas: int
    shards: int
    checkpointing: bool
    offload: bool

    def __str__(self) -> str:
        parts = (
            self.version == 1 and "FSDP1",
            f"{self.replicas} x {self.shards} shards" if self.replicas > 1 else None,
            "reshard" if self.reshard else "no reshard",
            self.checkpointing and "checkpoint",
            self.offload and "offload",
        )
        return ", ".join(part for part in parts if part)

    @property
    def units(self) -> str:
        return ", ".join(self.classes) or "the root"


@dataclass(frozen=True)
class Cost:
    """What one step spends on saving memory."""

    traffic_bytes: int
    """What each rank sends in FSDP's collectives."""
    between_nodes_bytes: int
    """What leaves each node."""
    host_bytes: int
    """What each rank copies between its GPU and the host."""
    recomputed_flops: int
    seconds: float
    """All of these at nominal speeds, with no overlap. It only orders the set-ups."""


@dataclass(frozen=True)
class Option:
    choice: Choice
    cost: Cost
    peak_bytes: int
    is_simulated: bool
    """It had a dry run of its own. Otherwise the peak is scaled from that of a similar set-up."""
    outcome: Literal["chosen", "fits", "over", "fails"]
    failure: str = ""
    """Why it did not pass `verify`."""

    @property
    def peak(self) -> str:
        return f"{'' if self.is_simulated else '~'}{format_bytes(self.peak_bytes)}"

    def to_dict(self) -> dict[str, Any]:
        choice = {**asdict(self.choice), "classes": list(self.choice.classes)}
        return {**asdict(self), "choice": choice}


@dataclass(frozen=True)
class Fit:
    limit_bytes: int
    considered: int
    options: tuple[Option, ...]
    """Cheapest first: some that were ruled out, the chosen one, and the runners-up."""
    config: str = ""
    """The chosen set-up as an accelerate YAML."""
    code: str = ""
    """The same as calls of `fully_shard`."""
    verified: str = ""
    """What `verify` said of it."""
    path: str | None = None
    """Where `config` was written."""

    @property
    def chosen(self) -> Option | None:
        return next((each for each in self.options if each.outcome == "chosen"), None)

    def to_dict(self) -> dict[str, Any]:
        options = [each.to_dict() for each in self.options]
        return {**vars(self), "options": options, "chosen": self.chosen and self.chosen.to_dict()}
