"""Sends a scenario through real accelerate or Trainer, as a config sets them up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardcheck.errors import BadInput
from shardcheck.hf.config import training
from shardcheck.hf.config.launch_config import LaunchConfig
from shardcheck.hf.config.reading import read_config
from shardcheck.hf.config.settings import SIZE_WRAP, TRANSFORMER_WRAP
from shardcheck.hf.config.training import wrap_exactly
from shardcheck.hf.kernels import no_split_classes
from shardcheck.hf.policy import Policy
from shardcheck.hf.scenarios import model_scenario
from shardcheck.parallel import wrapping
from shardcheck.parallel.wrapping import block_classes, require_classes
from shardcheck.scenario import Origin, Scenario

_NO_FILES = "Not exercised: loading pretrained weights, and saving a checkpoint (state_dict_type)."


def configured_scenario(
    model: str,
    config_path: str | Path,
    *,
    task: str | None = None,
    fsdp: int | None = None,
    wrap: Sequence[str] = (),
    min_params: int | None = None,
    precision: str | None = None,
    lora: bool = False,
    trust_remote_code: bool = False,
    world_size: int | None = None,
    **config_overrides: Any,
) -> Scenario:
    """`model_scenario`, sharded and trained by accelerate or Trainer as the file sets them up.

    `fsdp`, `wrap`, `min_params`, `precision` and `world_size` override the file.
    """
    config = read_config(
        config_path,
        fsdp=fsdp,
        wrap=wrap,
        min_params=min_params,
        precision=precision,
        world_size=world_size,
    )
    scenario = model_scenario(
        model, task=task, lora=lora, trust_remote_code=trust_remote_code, **config_overrides
    )
    return _configured(scenario, config)


def with_config(scenario: Scenario, config_path: str | Path, **overrides: Any) -> Scenario:
    """Any `scenario`, with the file in place of its `wrap`.

    `overrides` are those of `configured_scenario`.
    A `step` of its own is kept, and finds the `Accelerator` in `loop.extras["accelerator"]`.
    A `setup` of its own is kept too, and runs as it would under `accelerate launch`.
    """
    return _configured(scenario, read_config(config_path, **overrides))


def _configured(scenario: Scenario, config: LaunchConfig) -> Scenario:
    _require_classes(scenario, config)
    if scenario.origin and isinstance(scenario.wrap, Policy):
        obsolete = set(scenario.wrap.notes(_on_meta(scenario)))
        notes = tuple(note for note in scenario.origin.notes if note not in obsolete)
        scenario = replace(scenario, origin=replace(scenario.origin, notes=notes))
    config = replace(config, notes=(*config.notes, *_default_classes(scenario, config), _NO_FILES))
    return _through(scenario, config, _units_by_size(scenario, config))


def _through(scenario: Scenario, config: LaunchConfig, paths: wrapping.Paths | None) -> Scenario:
    set_up, step = training.BY_KIND[config.kind]

    def setup(model: nn.Module) -> tuple[Any, ...]:
        def adjust(plugin: Any) -> None:
            if paths is not None:
                wrap_exactly(wrapping.modules_at(paths, model), plugin)

        training.enter_launch(config)
        return scenario.setup(model) if scenario.setup else set_up(scenario, config, model, adjust)

    def full_size(seq_len: int | None, batch_size: int | None) -> Scenario:
        own_ranks = replace(config, world_size=config.shape.ranks, notes=config.full_size_notes)
        return _through(_full(scenario, seq_len, batch_size), own_ranks, None)

    origin = scenario.origin or Origin(full_size)
    return replace(
        scenario,
        wrap=None,
        optimizer=None,
        setup=setup,
        step=scenario.step or (None if scenario.setup else step),
        world_size=config.world_size,
        name=f"{scenario.name or 'a scenario'} with {Path(config.path).name}",
        origin=Origin(
            full_size,
            environment={**origin.environment, **config.environment},
            notes=(*origin.notes, *config.notes),
            findings=(*origin.findings, *config.findings),
            checks=(*origin.checks, "config"),
            gpu_ids=config.gpu_ids,
        ),
    )


def _require_classes(scenario: Scenario, config: LaunchConfig) -> None:
    if not config.settings.classes:
        return
    try:
        require_classes(config.settings.classes, _on_meta(_full(scenario)), _on_meta(scenario))
    except BadInput as error:
        where = f"{config.classes_at}: " if config.classes_at else ""
        raise BadInput(where + error.cause, error.fix) from None


def _default_classes(scenario: Scenario, config: LaunchConfig) -> Iterator[str]:
    if config.settings.wrap_policy == TRANSFORMER_WRAP and not config.settings.classes:
        model = _on_meta(scenario)
        listed, blocks = no_split_classes(model), block_classes(model)
        advice = f" To wrap just its repeated layers, name {','.join(blocks)}."
        note = f"The model's _no_split_modules: {', '.join(sorted(listed)) or 'none'}."
        yield note + advice if blocks and listed != set(blocks) else note


def _units_by_size(scenario: Scenario, config: LaunchConfig) -> wrapping.Paths | None:
    """What a size threshold selects at full size; in a tiny model it would select nothing."""
    threshold = config.settings.min_params
    if not (scenario.origin and config.settings.wrap_policy == SIZE_WRAP and threshold):
        return None
    full = _on_meta(_full(scenario))
    if config.settings.version == 1:
        return wrapping.paths_by_size(full, threshold)
    # Under FSDP2 accelerate also counts the parameters that inner units hold.
    return wrapping.paths_where(
        full, lambda part: sum(map(torch.numel, part.parameters())) > threshold
    )


def _full(scenario: Scenario, seq_len: int | None = None, size: int | None = None) -> Scenario:
    return scenario.origin.full_size(seq_len, size) if scenario.origin else scenario


def _on_meta(scenario: Scenario) -> nn.Module:
    with torch.device("meta"):
        return scenario.model()
