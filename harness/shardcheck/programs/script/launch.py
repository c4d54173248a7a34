"""What the user's launcher was told: as it was typed, and once it is understood."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class LaunchLine:
    """The words before the script's name that are not shardcheck's."""

    launcher: str | None = None
    """`torchrun`, `torch.distributed.launch` or `accelerate`, if the line names it."""
    torchrun_flags: tuple[str, ...] = ()
    accelerate_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Launch:
    """What a `LaunchLine` asks for."""

    ranks: int | None = None
    """On all nodes together. None if the line leaves it to a config or to the machine."""
    nodes: int = 1
    config: str | None = None
    config_values: Mapping[tuple[str, ...], object] = field(default_factory=dict)
    """The flags of `accelerate launch`, under the keys that they have in its config."""
    passes_local_rank: bool = False
    """The script gets `--local-rank`, as from `torch.distributed.launch`."""
    role: str = "default"
    run_id: str = "none"
    max_restarts: int = 0
    notes: tuple[str, ...] = ()
