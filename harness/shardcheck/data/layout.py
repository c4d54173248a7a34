"""How a model is divided into FSDP units, as plain data. Names are FQNs in the unwrapped model."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

NEVER_CALLED = frozenset({"ModuleList", "ModuleDict", "ParameterList", "ParameterDict"})
"""Containers that have no forward, so FSDP could never unshard one as a unit."""


@dataclass(frozen=True)
class UnitSettings:
    version: int
    strategy: str
    """A name of FSDP1's `ShardingStrategy`; FSDP2's settings are given the same names."""
    shards: int
    replicas: int
    param_dtype: str | None
    reduce_dtype: str | None
    offload: bool
    flat: bool = False
    """The optimizer sees one flat tensor for the whole unit."""
    divide_factor: float | None = None


@dataclass(frozen=True)
class Unit:
    """The parameters that FSDP gathers together: one `fully_shard` call, or one FSDP1 wrapper."""

    modules: tuple[str, ...]
    """Usually one path; "" is the root."""
    kind: str
    """The class of its first module."""
    parameters: tuple[str, ...]
    numel: int
    settings: UnitSettings

    @property
    def name(self) -> str:
        return " + ".join(module or "the root" for module in self.modules)


@dataclass(frozen=True)
class Parameter:
    name: str
    aliases: tuple[str, ...]
    """Its other names, if it is tied."""
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    unit: str | None
    ignored: bool
    """It lies inside a unit's module, and that unit does not manage it."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    units: tuple[Unit, ...] = ()
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    modules: Mapping[str, str] = field(default_factory=dict)
    """Each module's class, by path."""

    @property
    def layers(self) -> set[str]:
        return repeated_layers(self.modules, self.parameters)

    def is_plain_fsdp(self, ranks: int) -> bool:
        """Whether every unit spans all the ranks, and nothing trains outside the units."""
        spans = {unit.settings.shards * unit.settings.replicas for unit in self.units}
        trained = (each for each in self.parameters.values() if each.trainable and each.numel)
        return spans == {ranks} and all(each.unit for each in trained)

    def computes_in_fp32(self, unit: Unit) -> bool:
        """Whether the unit's largest parameter does. Adapters often do beside a 16-bit layer."""
        largest = max(map(self.parameters.__getitem__, unit.parameters), key=lambda p: p.numel)
        return (unit.settings.param_dtype or largest.dtype) in ("float32", "float64")

    def merged_with(self, other: "Layout") -> "Layout":
        """With the units, parameters and modules that only `other` has."""
        known = {unit.parameters for unit in self.units}
        units = (*self.units, *(unit for unit in other.units if unit.parameters not in known))
        parameters = {**self.parameters, **other.parameters, **self.parameters}
        return Layout(units, parameters, {**self.modules, **other.modules, **self.modules})


def is_within(name: str, *modules: str) -> bool:
    """Whether `name` is one of the modules at these paths, or something inside one."""
    return any(not module or name == module or name.startswith(f"{module}.") for module in modules)


def enclosing(path: str) -> Iterator[str]:
    """The paths of the modules around `path`, from the innermost to the root."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def repeated_layers(
    classes: Mapping[str, str], parameters: Iterable[str], skipped: Collection[str] = NEVER_CALLED
) -> set[str]:
    """The paths of a model's layers: its outermost numbered modules that hold smaller ones.

    `classes` has each module's class, by path. A module of a `skipped` class is no layer, though
    its children may be. If nothing is numbered, the layers are the entries of a `ModuleDict` or
    `Sequential` that share a class.
    """
    composite: set[str] = set()  # The modules that have a submodule with parameters.
    for name in parameters:
        composite.update(list(enclosing(name))[1:])
    numbered: set[str] = set()
    named: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for path in composite:
        parent, _, key = path.rpartition(".")
        if not path or classes.get(path) in skipped:
            continue
        if key.isdigit():
            numbered.add(path)
        elif classes.get(parent) in ("ModuleDict", "Sequential"):
            named[parent, classes.get(path)].add(path)
    layers = numbered or set().union(*(alike for alike in named.values() if len(alike) > 1))
    return {path for path in layers if layers.isdisjoint(enclosing(path))}
