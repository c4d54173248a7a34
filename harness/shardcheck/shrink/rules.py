"""A rule rewrites the positive integers in the settings whose names match its pattern."""

import re
from collections.abc import Callable, Mapping
from typing import Any

ConfigDict = dict[str, Any]
"""A model's settings, by name."""
Rules = Mapping[str, Callable[[int], int]]
"""Each key is a regular expression for a setting's whole name. The first match applies."""


def at_most(limit: int) -> Callable[[int], int]:
    return lambda value: min(value, limit)


def unchanged(value: int) -> int:
    return value


def apply(rules: Rules, settings: ConfigDict) -> ConfigDict:
    return {name: _rewrite(rules, name, value) for name, value in settings.items()}


def _rewrite(rules: Rules, name: str, value: Any) -> Any:
    if isinstance(value, dict) and name not in ("id2label", "label2id"):
        return apply(rules, value)
    if isinstance(value, list | tuple):
        return type(value)(_rewrite(rules, name, item) for item in value)
    if type(value) is int and value > 0:
        for pattern, rule in rules.items():
            if re.fullmatch(pattern, str(name)):
                return rule(value)
    return value


def first(settings: ConfigDict, *names: str) -> int:
    """The value of the first of `names` that is set to an integer, or 0."""
    return next((settings[name] for name in names if type(settings.get(name)) is int), 0)
