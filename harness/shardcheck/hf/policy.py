"""How `--model` shards: the `wrap` of its Scenario."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import nn

from shardcheck.errors import BadInput
from shardcheck.hf.lora import adapter_units
from shardcheck.options import require_count
from shardcheck.parallel import wrapping
from shardcheck.wrap_policy import PRECISIONS, WrapPolicy


def require_choices(
    version: int | None, precision: str | None, classes: Collection[str], min_params: int | None
) -> None:
    """Validates the sharding flags. None means that a default or a config decides."""
    if version not in (None, 1, 2):
        raise BadInput(f"There is no FSDP version {version!r}.", "choose 1 or 2.")
    if precision not in (None, *PRECISIONS):
        raise BadInput(
            f"{precision!r} is not a precision.", f"choose from {', '.join(PRECISIONS)}."
        )
    if min_params is not None:
        require_count("parameters that make a unit", min_params)
        if classes:
            raise BadInput("Units are chosen both by class and by size.", "give one of the two.")


@dataclass(frozen=True)
class Policy:
    """Chooses units by `classes`, else by `paths`, else among the model's repeated layers."""

    version: int
    precision: str
    classes: tuple[str, ...] = ()
    paths: wrapping.Paths | None = None
    adapters: bool = False
    """Also make a unit of each LoRA adapter, as peft's own wrap policy does."""

    def __call__(self, model: nn.Module) -> nn.Module:
        paths = wrapping.paths_where(model, self.units_of(model).__contains__)
        return WrapPolicy(tuple(paths), self.version, self.precision)(model)

    def units_of(self, model: nn.Module) -> set[nn.Module]:
        """The units below the root."""
        return self._candidates(model) - self._left_to_parents(model)

    def notes(self, model: nn.Module) -> Iterator[str]:
        if not self.classes and self.paths is None:
            blocks = ", ".join(wrapping.block_classes(model))
            yield f"Wrapped {blocks}." if blocks else "It has no repeated layers to wrap."
        left = self._left_to_parents(model)
        if paths := wrapping.paths_where(model, left.__contains__):
            yield f"Not made units, since that would split a tied parameter: {', '.join(paths)}."

    def _candidates(self, model: nn.Module) -> set[nn.Module]:
        if self.paths is None:
            chosen = wrapping.modules_of(self.classes or wrapping.block_classes(model), model)
        else:
            chosen = wrapping.modules_at(self.paths, model)
        return chosen | adapter_units(model) if self.adapters else chosen

    def _left_to_parents(self, model: nn.Module) -> set[nn.Module]:
        """The candidates that would split a tied parameter, and so stay in their parent's unit.

        A class that the user named is wrapped regardless, since that choice is what is checked.
        """
        ours = self._candidates(model) - wrapping.modules_of(self.classes, model)
        return wrapping.splitting_ties(ours, model)
