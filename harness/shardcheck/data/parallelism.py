"""Which parallelisms a job combines, and the mesh of ranks that they share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

KINDS = ("FSDP1", "FSDP2", "DDP", "PP", "CP", "TP", "EP")
"""In the order in which a report names them."""
_DATA_PARALLEL = frozenset({"FSDP1", "FSDP2", "DDP"})


@dataclass(frozen=True)
class Parallelism:
    """Also the fact that a rank emits of its own part of the model."""

    kinds: tuple[str, ...] = ()
    """Those that torch's own classes reveal. A parallelism that is written by hand has none."""
    mesh: Mapping[str, int] = field(default_factory=dict)
    """The size of each dimension that has several ranks, outermost first."""

    @property
    def splits_the_model(self) -> bool:
        return not _DATA_PARALLEL.issuperset(self.kinds)

    @property
    def mesh_in_words(self) -> str:
        """As in "dp=2 x tp=2". Empty for plain data parallelism, where the ranks say it all."""
        if self.kinds and len(self.mesh) == 1 and not self.splits_the_model:
            return ""
        return describe_mesh(self.mesh)

    def to_dict(self) -> dict[str, Any]:
        return {"kinds": list(self.kinds), "mesh": dict(self.mesh)}


def describe_mesh(mesh: Mapping[str, int]) -> str:
    return " x ".join(f"{name}={size}" for name, size in mesh.items())


def combined(seen: Iterable[Parallelism]) -> Parallelism:
    """The whole job's, from what its ranks saw at any time. Stages may be sharded differently."""
    kinds: set[str] = set()
    mesh: Mapping[str, int] = {}
    for each in seen:
        kinds.update(each.kinds)
        if len(each.mesh) >= len(mesh):
            mesh = each.mesh
    return Parallelism(tuple(kind for kind in KINDS if kind in kinds), mesh)
