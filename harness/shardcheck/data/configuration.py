"""Which framework a job configures FSDP through, and a change to that configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Framework = Literal["trainer", "accelerate config", "accelerate plugin", "lightning"]


@dataclass(frozen=True)
class Configured:
    """The program has given its FSDP settings to this framework."""

    framework: Framework


@dataclass(frozen=True)
class Change:
    framework: Framework
    values: Mapping[str, object]
    """Under the names that the framework's Python API has for them."""
    is_of_fsdp: bool = True
    """If not, they are arguments of `TrainingArguments`, or of Lightning's Trainer or Fabric."""
