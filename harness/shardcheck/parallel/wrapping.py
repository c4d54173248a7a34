"""Chooses the modules that become FSDP units: by class, or by size.

A size threshold means nothing on a tiny model, where every module is below it. So such a policy
runs on the full-size model, built on the meta device, and its choice is carried over by path.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import nn
from torch.distributed.fsdp.wrap import _recursive_wrap, size_based_auto_wrap_policy

from shardcheck.data.layout import repeated_layers
from shardcheck.data.names import pattern_of
from shardcheck.errors import BadInput, closest


def block_classes(model: nn.Module) -> tuple[str, ...]:
    """The classes of the model's repeated layers, which are what one usually wraps."""
    return tuple(dict.fromkeys(type(layer).__name__ for layer in layers_of(model)))


def layers_of(model: nn.Module, *, with_torch_classes: bool = False) -> list[nn.Module]:
    """The model's repeated layers.

    By default torch's own classes are skipped: wrapping by a class such as `Sequential` would
    select too many modules.
    """
    modules = dict(model.named_modules())
    classes, skipped = {}, set()
    for path, module in modules.items():
        classes[path] = type(module).__name__
        is_torchs = type(module).__module__.startswith("torch.")
        if not _has_forward(module) or (is_torchs and not with_torch_classes):
            skipped.add(classes[path])
    names = dict(model.named_parameters(remove_duplicate=False))
    paths = repeated_layers(classes, names, skipped)
    return [module for path, module in modules.items() if path in paths]


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def class_names(wrap: Sequence[str]) -> tuple[str, ...]:
    """The names in `"A, B"` or `["A", "B"]`."""
    listed = wrap if isinstance(wrap, str) else ",".join(wrap)
    return tuple(dict.fromkeys(name.strip() for name in listed.split(",") if name.strip()))


def require_classes(names: Sequence[str], model: nn.Module, tiny: nn.Module | None = None) -> None:
    """Raises `BadInput` unless each name is a class that can be a unit of `model`.

    `tiny` is the shrunken model that is trained in place of `model`, and needs the classes too.
    """
    present = {type(module).__name__: module for module in model.modules()}
    blocks = block_classes(model)
    usual = f"the usual choice is {','.join(blocks) or type(model).__name__}."
    for name in names:
        if name not in present:
            guess = _intended(name, present, blocks)
            raise BadInput(
                f"{type(model).__name__} has no module of class {name}.",
                f"did you mean {guess}? Names are case-sensitive." if guess else usual,
            )
        if not _has_forward(present[name]):
            raise BadInput(f"{name} is never called, so it cannot be an FSDP unit.", usual)
        if tiny is not None and all(type(part).__name__ != name for part in tiny.modules()):
            raise BadInput(f"The tiny {type(model).__name__} has lost its {name}.", usual)


def _intended(name: str, present: Collection[str], blocks: Collection[str]) -> str | None:
    """The class that the user probably meant by a misspelt name."""
    same_letters = [known for known in present if known.lower() == name.lower()]
    if same_letters:
        return same_letters[0]
    # LlamaLayer is spelt more like LlamaModel than like the layer that was meant.
    means_a_block = name.lower().endswith(("layer", "block"))
    return closest(name, blocks if means_a_block else present)


def modules_of(names: Collection[str], model: nn.Module) -> set[nn.Module]:
    return {module for module in model.modules() if type(module).__name__ in names} - {model}


def splitting_ties(units: Collection[nn.Module], model: nn.Module) -> set[nn.Module]:
    """The units that share a parameter with a module outside themselves."""
    fqns: dict[nn.Parameter, set[str]] = defaultdict(set)
    for path, parameter in model.named_parameters(remove_duplicate=False):
        fqns[parameter].add(path)
    prefixes: dict[nn.Module, tuple[str, ...]] = defaultdict(tuple)
    for path, module in model.named_modules(remove_duplicate=False):
        prefixes[module] += (f"{path}.",)
    splitting = set()
    for unit in units:
        for parameter in unit.parameters():
            if not all(fqn.startswith(prefixes[unit]) for fqn in fqns[parameter]):
                splitting.add(unit)
    return splitting


Paths = Mapping[str, str]
"""The class name of each selected module, by its path. The root is never among them."""


def paths_where(model: nn.Module, predicate: Callable[[nn.Module], bool]) -> Paths:
    return {
        path: type(module).__name__
        for path, module in model.named_modules()
        if path and predicate(module)
    }


def paths_by_policy(model: nn.Module, policy: Callable[..., bool]) -> Paths:
    """What an FSDP1 `auto_wrap_policy` function selects."""
    return paths_where(model, modules_selected(model, policy).__contains__)


def paths_by_size(model: nn.Module, min_params: int) -> Paths:
    """The modules that hold at least `min_params` parameters outside smaller units."""
    policy = functools.partial(size_based_auto_wrap_policy, min_num_params=min_params)
    return paths_by_policy(model, policy)


def modules_at(paths: Paths, model: nn.Module) -> set[nn.Module]:
    """The modules of `model`, tiny or full-size, that correspond to `paths`."""
    modules = dict(model.named_modules())
    if all(type(modules.get(path)).__name__ == name for path, name in paths.items()):
        return {modules[path] for path in paths}
    # The tiny model has fewer layers, so match paths with their indices left out.
    wanted = {(pattern_of(path), name) for path, name in paths.items()}
    return {
        module
        for path, module in modules.items()
        if (pattern_of(path), type(module).__name__) in wanted
    }


def modules_selected(model: nn.Module, policy: Callable[..., bool]) -> set[nn.Module]:
    """The modules below the root that `policy` would wrap. Nothing is wrapped."""
    selected: set[nn.Module] = set()

    def note(module: nn.Module, **_: Any) -> nn.Module:
        selected.add(module)
        return module

    _recursive_wrap(model, policy, note, set(), set(), only_wrap_children=True)
    return selected
