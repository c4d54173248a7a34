"""The values of `--shrink-set`, which take the place of what the rules would choose."""

import ast
from collections.abc import Iterable, Mapping

from shardcheck.errors import BadInput, closest
from shardcheck.shrink.configs import may_be_of_model
from shardcheck.shrink.rules import ConfigDict


def parse_overrides(assignments: Iterable[str]) -> dict[str, object]:
    """Reads each `NAME=VALUE`. A value is a Python literal, or else a string."""
    values: dict[str, object] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        if not (text and all(part.isidentifier() for part in name.split("."))):
            raise BadInput(
                f"--shrink-set got {assignment!r}, which is not NAME=VALUE.",
                "name a field of the model's config, as in --shrink-set n_layers=2.",
            )
        try:
            values[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, TypeError, SyntaxError):
            values[name] = text
    return values


class Overrides:
    """Hands out the values, and remembers which names have matched a setting.

    `depth` matches that setting in any config, and `vision.depth` only in one held as `vision`.
    A nested config of the data or the training must be named, as in `data.dim`.
    """

    def __init__(self, values: Mapping[str, object]) -> None:
        # The longer name wins, so it comes last.
        self._values = {name: values[name] for name in sorted(values, key=len)}
        self._matched: set[str] = set()
        self._seen: set[str] = set()
        self.numbers: dict[str, int] = {}
        """The settings so far that may be sizes, with the values that they had."""

    def within(self, path: str, settings: ConfigDict) -> ConfigDict:
        """The values for the config that has these `settings`, and is held at `path`."""
        self._seen.update(settings)
        self.numbers |= {name: n for name, n in settings.items() if type(n) is int and n > 2}
        is_of_model = all(map(may_be_of_model, path.split(".")[1:]))
        found = {}
        for dotted, value in self._values.items():
            name = dotted.rpartition(".")[2]
            is_meant = f".{path}.{name}".endswith(f".{dotted}") and (is_of_model or name != dotted)
            if name in settings and is_meant:
                self._matched.add(dotted)
                found[name] = value
        return found

    def unmatched(self) -> list[str]:
        """A sentence for each name that has matched nothing so far."""
        sentences = []
        for name in self._values:
            if name not in self._matched:
                guess = closest(name.rpartition(".")[2], self._seen)
                hint = f" Did you mean {guess}?" if guess else ""
                sentences.append(f"--shrink-set {name} matched no setting of a model.{hint}")
        return sentences
