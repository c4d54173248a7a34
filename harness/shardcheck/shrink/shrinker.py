"""Shrinks the configs among a constructor's arguments, and remembers what they were."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from shardcheck.data.facts import Shrunk
from shardcheck.errors import Refuse
from shardcheck.shrink import configs, sizes
from shardcheck.shrink.overrides import Overrides
from shardcheck.shrink.rules import ConfigDict

Changes = dict[str, tuple[object, object]]
"""The old and the new value of each setting that was changed."""

_DEEPEST_CONFIG = 4
_MOST_ADVISED = 12
_SEED = 0


@contextmanager
def as_from_a_checkpoint() -> Iterator[None]:
    """All ranks draw the same weights, on the CPU, and the RNG state does not advance."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(_SEED)
        yield


@dataclass(frozen=True)
class _Edit:
    """A change of a config in place."""

    config: object
    update: Callable[[Any, ConfigDict], object]
    before: ConfigDict
    after: ConfigDict


class Shrinker:
    """All the patches of `--shrink` in one rank share one of these."""

    def __init__(
        self,
        values: Mapping[str, object],
        emit: Callable[[Shrunk], None],
        note: Callable[[str], None],
        refuse: Refuse,
    ) -> None:
        self.overrides = Overrides(values)
        self.note, self.refuse, self._emit = note, refuse, emit
        self.config_classes: dict[type, Callable[[Any], tuple[ConfigDict, ConfigDict]]] = {}
        """For a library with rules of its own: a config's attributes at full size, and tiny."""
        self.module_classes: dict[type, Callable[[ConfigDict], ConfigDict]] = {}
        """The same for a library whose modules take plain arguments: gives the tiny ones."""
        self.widths: dict[int, int] = {}
        """The tiny width of each text encoder so far, by its real one."""
        self.full_sizes: WeakKeyDictionary[nn.Module, Callable[[], nn.Module]] = WeakKeyDictionary()
        """For each tiny model, a function that builds the real one."""
        self.is_paused = False
        self._edits: dict[int, _Edit] = {}
        self._has_shrunk = False

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """Meanwhile, constructors get their arguments unchanged."""
        was_paused, self.is_paused = self.is_paused, is_paused
        try:
            yield
        finally:
            self.is_paused = was_paused

    def shrunk(self) -> None:
        self._has_shrunk = True
        self._emit(Shrunk())

    def replaced(self, name: str, model: nn.Module, size: int, build: Callable[[], Any]) -> None:
        """`model` is random, and stands for the pretrained one that `build` gives the shape of."""
        self.full_sizes[model] = build
        stand_in = f"a random {type(model).__name__} of {size:,} parameters"
        self.note(f"--shrink replaced {name} with {stand_in}.")

    def advice(self) -> str:
        """What to do about a model that is still too large."""
        numbers = [f"{name}={value}" for name, value in self.overrides.numbers.items()]
        if not numbers:
            return "write smaller sizes into the script: it passes none that --shrink could change."
        return " ".join(
            [
                "make the model smaller with --shrink-set NAME=VALUE.",
                f"It was given {', '.join(numbers[:_MOST_ADVISED])}.",
                *self.overrides.unmatched(),
            ]
        )

    def note_what_was_missed(self) -> None:
        for sentence in self.overrides.unmatched():
            self.note(sentence)
        if not self._has_shrunk:
            self.note("--shrink found nothing to shrink.")

    def has_edited(self, config: object) -> bool:
        return id(config) in self._edits

    def at_full_size(self, tiny: nn.Module) -> nn.Module:
        """The model that `tiny` stands for, on the meta device."""
        for edit in self._edits.values():
            edit.update(edit.config, edit.before)
        try:
            with self.paused(), torch.random.fork_rng(devices=[]), torch.device("meta"):
                return self.full_sizes[tiny]()
        finally:
            for edit in self._edits.values():
                edit.update(edit.config, edit.after)

    def tiny_arguments(
        self, module: nn.Module, arguments: ConfigDict, as_config: bool, log: Changes
    ) -> ConfigDict:
        """The arguments to replace. With `as_config`, they also count as a config themselves."""
        for module_class, rules in self.module_classes.items():
            if isinstance(module, module_class):
                return self._changed(arguments, rules(arguments), (), log)
        if as_config:
            return self._tiny_settings(arguments, (), 0, log)
        return self._tiny_parts(arguments, (), 0, log)

    def _changed(
        self, settings: ConfigDict, tiny: ConfigDict, path: tuple[str, ...], log: Changes
    ) -> ConfigDict:
        """Those of the `tiny` settings and the overrides that differ from `settings`."""
        changed = {}
        for name, value in (tiny | self.overrides.within(".".join(path), settings)).items():
            if value is not settings[name] and value != settings[name]:
                changed[name] = value
                log[".".join((*path[1:], name))] = settings[name], value
        return changed

    def _tiny_settings(
        self, settings: ConfigDict, path: tuple[str, ...], width: int, log: Changes
    ) -> ConfigDict:
        """`width` is that of the architecture around these settings, or 0 outside any."""
        if configs.is_large_architecture(settings):
            width = sizes.model_width(settings)
        tiny = configs.tiny_sizes(settings, width) if width else {}
        tiny = self._changed(settings, tiny, path, log)
        return self._tiny_parts(settings, path, width, log) | tiny

    def _tiny_parts(
        self, settings: ConfigDict, path: tuple[str, ...], width: int, log: Changes
    ) -> ConfigDict:
        """Shrinks the configs among `settings` in place. Returns copies of the immutable ones."""
        copies = {}
        for name, part in settings.items():
            if len(path) == _DEEPEST_CONFIG or self.has_edited(part):
                continue
            if self._shrink_by_its_library(part, log):
                continue
            before = configs.settings_of(part)
            around = width if configs.may_be_of_model(name) else 0
            if after := self._tiny_settings(before, (*path, name), around, log):
                tiny = configs.updated(part, after)
                if tiny is part:
                    before = {each: before[each] for each in after}
                    self._edits[id(part)] = _Edit(part, configs.updated, before, after)
                else:
                    copies[name] = tiny
        return copies

    def _shrink_by_its_library(self, config: object, log: Changes) -> bool:
        """Returns whether a library's own rules are in charge of `config`."""
        for config_class, both_sizes in self.config_classes.items():
            if isinstance(config, config_class):
                full, tiny = both_sizes(config)
                after = {name: value for name, value in tiny.items() if full.get(name) != value}
                before = {name: full[name] for name in after if name in full}
                if after:
                    _set_attributes(config, after)
                    self._edits[id(config)] = _Edit(config, _set_attributes, before, after)
                    log |= {name: (before[name], after[name]) for name in before}
                return True
        return False


def _set_attributes(config: object, attributes: ConfigDict) -> None:
    vars(config).update(attributes)
