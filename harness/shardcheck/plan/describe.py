"""Turns a model's layout and one step's collectives into a Plan."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from shardcheck.data.layout import NEVER_CALLED, Layout, Parameter, Unit, enclosing
from shardcheck.data.names import Folder, natural_order, pattern_of
from shardcheck.data.plan import ROOT, Candidate, Plan, Traffic, UnitGroup

_SHORT_DTYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_KINDS = {
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
}


def plan_from(
    layout: Layout,
    world_size: int,
    collectives: Iterable[tuple[str, int]] | None,
    wrapped: Collection[str] = (),
    checkpointed: Iterable[str] = (),
) -> Plan:
    """Builds the plan.

    `collectives` has the name and the unsharded bytes of each collective in one steady-state step.
    Those that move no tensor, such as barriers, are ignored. `wrapped` has the FQNs of the modules
    that FSDP wraps, because a layout omits the units that hold no parameter. `checkpointed` has
    those of the modules that ran inside a checkpoint.
    """
    parameters = layout.parameters.values()
    names = Folder(layout.parameters)
    ties = [" = ".join((each.name, *each.aliases)) for each in parameters if each.aliases]
    outside = [each.name for each in parameters if not (each.unit or each.ignored)]
    recomputed = Folder(layout.modules).fold(_with_whole_layers(set(checkpointed), layout))
    return Plan(
        world_size=world_size,
        parameters=sum(each.numel for each in parameters),
        units=_unit_groups(layout, wrapped),
        tied=tuple(Folder(()).fold(ties)),
        frozen=tuple(names.fold(each.name for each in parameters if not each.trainable)),
        ignored=tuple(names.fold(each.name for each in parameters if each.ignored)),
        outside=tuple(names.fold(outside)),
        collectives=None if collectives is None else _traffic(collectives),
        candidates=_candidates(layout),
        checkpointed=None if collectives is None else tuple(sorted(recomputed, key=natural_order)),
    )


def _with_whole_layers(checkpointed: set[str], layout: Layout) -> list[str]:
    """A checkpoint around a layer's `forward` shows only in its parts, but it is the layer's."""
    bare: set[str] = set()  # The modules that have a submodule's parameter outside any checkpoint.
    for name in layout.parameters:
        around = list(enclosing(name))
        if checkpointed.isdisjoint(around):
            bare.update(around[1:])
    paths = checkpointed | (layout.layers - bare)
    return [path or ROOT for path in paths if paths.isdisjoint(enclosing(path))]


def collective_kind(operation: str) -> str | None:
    """The kind, as in "all-gather", of any of torch's names, as in `_allgather_base_`."""
    letters = "".join(filter(str.isalpha, operation))
    return next((kind for prefix, kind in _KINDS.items() if letters.startswith(prefix)), None)


def unit_paths(layout: Layout) -> set[str]:
    return {path for unit in layout.units for path in unit.modules}


def _traffic(collectives: Iterable[tuple[str, int]]) -> dict[str, Traffic]:
    sizes: dict[str, list[int]] = defaultdict(list)
    for operation, nbytes in collectives:
        if kind := collective_kind(operation):
            sizes[kind].append(nbytes)
    return {kind: Traffic(len(each), sum(each)) for kind, each in sorted(sizes.items())}


def _unit_groups(layout: Layout, wrapped: Collection[str]) -> tuple[UnitGroup, ...]:
    """Folds the units that differ only in an index, such as repeated layers, into groups."""
    units = []  # The FQNs of each unit's modules, and a nameless group of that one unit.
    for unit in layout.units:
        group = UnitGroup("", unit.kind, 1, unit.numel, _strategy(unit), _precision(unit, layout))
        units.append((unit.modules, group))
    empty = set(wrapped) - unit_paths(layout)
    units += [((path,), UnitGroup("", layout.modules[path], 1, 0, "", "")) for path in empty]
    paths = unit_paths(layout) | empty
    alike: dict[tuple[UnitGroup, int], list[str]] = defaultdict(list)
    seen: Counter[str] = Counter()
    for modules, group in units:
        name = " + ".join(path or ROOT for path in modules)
        seen[name] += 1  # FSDP2 can keep several groups of parameters on one module.
        depth = sum(path in paths for path in enclosing(modules[0]))
        alike[group, depth].append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    folder = Folder(layout.modules)
    groups = []
    for (group, depth), names in alike.items():
        for name, count in folder.fold(names).items():
            groups.append(replace(group, name=name, count=count, depth=depth))
    return in_tree_order(groups)


def in_tree_order(groups: Iterable[UnitGroup]) -> tuple[UnitGroup, ...]:
    """The root first, and each group right before the groups inside it."""

    def order(group: UnitGroup) -> tuple[object, ...]:
        return group.name != ROOT, pattern_of(group.name).split("."), natural_order(group.name)

    return tuple(sorted(groups, key=order))


def _strategy(unit: Unit) -> str:
    settings = unit.settings
    is_hybrid = settings.shards > 1 and settings.replicas > 1
    details = {
        f"FSDP{settings.version} {settings.strategy}": True,
        f"{settings.replicas} replicas of {settings.shards} shards": is_hybrid,
        "flat": settings.flat,
        "CPU offload": settings.offload,
        f"gradients divided by {settings.divide_factor}": settings.divide_factor is not None,
    }
    return ", ".join(text for text, applies in details.items() if applies)


def _precision(unit: Unit, layout: Layout) -> str:
    stored = short_dtypes(layout.parameters[name].dtype for name in unit.parameters)
    compute = short_dtypes([unit.settings.param_dtype or stored])
    reduce = short_dtypes([unit.settings.reduce_dtype or compute])
    if stored == compute == reduce:
        return stored
    return f"{stored} weights, {compute} compute, {reduce} reduce"


def short_dtypes(dtypes: Iterable[str]) -> str:
    return "+".join(sorted({_SHORT_DTYPES.get(dtype, dtype) for dtype in dtypes}))


def _candidates(layout: Layout) -> tuple[Candidate, ...]:
    """What wrapping each class that holds parameters would give, the usual choice first."""
    paths_by_class: dict[str, set[str]] = defaultdict(set)
    for parameter in layout.parameters.values():
        for name in (parameter.name, *parameter.aliases):
            for path in enclosing(name):
                if path and (kind := layout.modules.get(path)) and kind not in NEVER_CALLED:
                    paths_by_class[kind].add(path)
    layers = layout.layers
    found = [_candidate(kind, paths, layout, layers) for kind, paths in paths_by_class.items()]
    return tuple(sorted(found, key=lambda each: (not each.is_layer, each.largest, each.kind)))


def _candidate(kind: str, paths: set[str], layout: Layout, layers: set[str]) -> Candidate:
    sizes: Counter[str] = Counter()
    splits_tie = False
    for parameter in layout.parameters.values():
        owners = owners_of(parameter, paths)
        splits_tie |= len(owners) > 1
        # A parameter that is tied across units can only belong to the root.
        sizes[owners.pop() if len(owners) == 1 else ""] += parameter.numel
    in_use = paths <= unit_paths(layout)
    is_layer = bool(paths & layers)
    return Candidate(kind, len(paths) + 1, max(sizes.values()), is_layer, in_use, splits_tie)


def owners_of(parameter: Parameter, units: Collection[str]) -> set[str]:
    """The innermost of `units`, or else the root, around each of the parameter's names."""
    return {
        next((path for path in enclosing(name) if path in units), "")
        for name in (parameter.name, *parameter.aliases)
    }
