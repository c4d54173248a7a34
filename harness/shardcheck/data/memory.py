"""A prediction of one rank's GPU memory, as plain data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from shardcheck.data.quantities import format_bytes
from shardcheck.options import Workload

Part = Literal["parameters", "gradients", "optimizer", "activations", "gathered", "logits", "other"]
Phase = Literal["load", "wrap", "forward", "backward", "optimizer"]


PARTS: Mapping[Part, str] = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "gathered": "gathered units",
    "logits": "logits",
    "other": "optimizer scratch",
}
"""What the reports call each part of the memory, in the order in which they stack them."""
SHARDED_PARTS: tuple[Part, ...] = ("parameters", "gradients", "optimizer", "other")
"""Those that shrink with the number of shards, and that offloading moves to the host."""
NOT_COUNTED = ("the CUDA context", "NCCL buffers", "kernel workspaces", "fragmentation")


@dataclass(frozen=True)
class Moment:
    """The bytes that are allocated at one instant of a dry run."""

    step: int
    """From 1; 0 while the model is loaded and wrapped."""
    phase: Phase
    module: str | None
    """The path of the innermost module at work; "" is the root."""
    parts: Mapping[Part, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def where(self) -> str:
        """As in "in the forward pass of step 2, in lm_head"."""
        if not self.step:
            return f"while the model is {'loaded' if self.phase == 'load' else 'wrapped'}"
        phase = "optimizer" if self.phase == "optimizer" else f"{self.phase} pass"
        module = "" if self.module is None else f", in {self.module or 'the root module'}"
        return f"in the {phase} of step {self.step}{module}"

    def to_dict(self) -> dict[str, Any]:
        parts = {f"{part}_bytes": nbytes for part, nbytes in self.parts.items()}
        place = {"step": self.step, "phase": self.phase, "module": self.module}
        return {**place, "bytes": self.total, **parts}


@dataclass(frozen=True)
class Remedy:
    """A change to the set-up that saves memory, and the result of simulating it."""

    name: str
    change: str
    peak_bytes: int | None = None
    """None if the changed set-up could not be simulated."""
    running_bytes: int | None = None
    """The peak of the steps, which is lower where loading sets the peak."""
    fits: bool = False

    @property
    def outcome(self) -> str:
        if self.peak_bytes is None or self.running_bytes is None:
            return "could not be simulated"
        if self.running_bytes == self.peak_bytes:
            return format_bytes(self.peak_bytes)
        return f"{format_bytes(self.running_bytes)}, after {format_bytes(self.peak_bytes)} to load"


@dataclass(frozen=True)
class Memory:
    workload: Workload
    loading: Moment
    """The peak before the first step."""
    running: Moment
    """The peak during the steps."""
    timeline: tuple[Moment, ...] = ()
    """The run cut into a few hundred intervals, with the peak of each."""
    host_bytes: int = 0
    """What CPU offload keeps in host memory."""
    limit_bytes: int | None = None
    remedies: tuple[Remedy, ...] = ()

    @property
    def peak(self) -> Moment:
        """The overall peak. If only the forward pass was asked for, loading does not count."""
        is_loading = self.loading.total > self.running.total and not self.workload.forward_only
        return self.loading if is_loading else self.running

    @property
    def peak_bytes(self) -> int:
        return self.peak.total

    @property
    def needed_bytes(self) -> int:
        """What a limit must allow, since even a single forward pass needs the model loaded."""
        return max(self.loading.total, self.running.total)

    def to_dict(self) -> dict[str, Any]:
        return {
            "peak_bytes": self.peak_bytes,
            "phase": self.peak.phase,
            "module": self.peak.module,
            "loading_bytes": self.loading.total,
            "running_bytes": self.running.total,
            **{f"{part}_bytes": nbytes for part, nbytes in self.running.parts.items()},
            "host_bytes": self.host_bytes,
            "limit_bytes": self.limit_bytes,
            "workload": asdict(self.workload),
            "not_counted": list(NOT_COUNTED),
            "remedies": [asdict(remedy) for remedy in self.remedies],
            "timeline": [moment.to_dict() for moment in self.timeline],
        }
