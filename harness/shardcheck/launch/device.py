"""The device of the rank that this process is."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_assigned = "cpu"


def assign_device(name: str) -> None:
    global _assigned
    _assigned = name


def device() -> "torch.device":
    """This rank's device; the CPU outside a run."""
    import torch

    return torch.device(_assigned)
