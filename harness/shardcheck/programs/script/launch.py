"""What the user's launcher was told: as it was typed, and once it is understood."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_LAUNCHERS = {
    "torchrun": "torchrun",
    "-m torch.distributed.run": "torchrun",
    "-m torch.distributed.launch": "torch.distributed.launch",
    "accelerate launch": "accelerate",
    "accelerate-launch": "accelerate",
    "-m accelerate.commands.launch": "accelerate",
}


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
    """On all nodes together, or as -n says. None if it is left to a config or the machine."""
    nodes: int = 1
    config: str | None = None
    config_values: Mapping[tuple[str, ...], object] = field(default_factory=dict)
    """The flags of `accelerate launch`, under the keys that they have in its config."""
    passes_local_rank: bool = False
    """The script gets `--local-rank`, as from `torch.distributed.launch`."""
    has_launcher: bool = field(default=False, compare=False)
    """The line names a launcher, or has a flag of one."""
    role: str = "default"
    run_id: str = "none"
    max_restarts: int = 0
    notes: tuple[str, ...] = ()


def launcher_at(words: Sequence[str]) -> tuple[str, int] | None:
    """The launcher that the first words name, and how many words that takes."""
    for length in (1, 2):
        name = " ".join([Path(words[0]).name, *words[1:length]])
        if name in _LAUNCHERS:
            return _LAUNCHERS[name], length
    return None


def is_python(word: str) -> bool:
    return re.fullmatch(r"python[\d.]*", Path(word).name) is not None
