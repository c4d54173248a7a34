"""The Scenario behind `--config`: trained by real accelerate or Trainer, as the file says."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardcheck.errors import BadInput
from shardcheck.hf.config import model_parallel, training
from shardcheck.hf.config.launch_config import LaunchConfig
from shardcheck.hf.config.reading import read_config
from shardcheck.hf.config.settings import SIZE_WRAP, TRANSFORMER_WRAP
from shardcheck.hf.policy import Policy
from shardcheck.hf.scenarios import model_scenario
from shardcheck.integrations.accelerate import why_no_tensor_parallel
from shardcheck.parallel import wrapping
from shardcheck.scenario import Origin, Scenario, is_resizable

_NO_FILES = "Not exercised: loading pretrained weights, and saving a checkpoint (state_dict_type)."
_NO_TENSOR_PARALLEL = "Tensor parallelism is left out, as a baseline of version 1 has it."


def configured_scenario(
    model: str,
    config_path: str | Path | None,
    *,
    task: str | None = None,
    fsdp: int | None = None,
    wrap: Sequence[str] = (),
    min_params: int | None = None,
    precision: str | None = None,
    lora: bool = False,
    trust_remote_code: bool = False,
    world_size: int | None = None,
    tp: int | None = None,
    cp: int | None = None,
    **model_options: Any,
) -> Scenario:
    """`model_scenario`, sharded and trained by accelerate or Trainer as the file sets them up.

    `fsdp`, `wrap`, `min_params`, `precision`, `world_size`, `tp` and `cp` override the file. With
    `tp` or `cp` there need be none. Other keywords are those of `model_scenario`.
    """
    if config_path is None and tp is None and cp is None:
        raise BadInput("There is no config.", "give its path, or call `model_scenario`.")
    # The library makes its own master weights, so only fp32 changes what is loaded.
    model_options["precision"] = precision if precision == "fp32" else None
    # The file is read first, since its errors are quick to find.
    scenario = functools.cache(
        lambda: model_scenario(
            model, task=task, lora=lora, trust_remote_code=trust_remote_code, **model_options
        )
    )
    config = read_config(
        config_path,
        fsdp=fsdp,
        wrap=wrap,
        min_params=min_params,
        precision=precision,
        world_size=world_size,
        tp=tp,
        cp=cp,
        obstacle=lambda *asked: model_parallel.obstacle(scenario(), *asked),
    )
    return _configured(scenario(), config)


def with_config(scenario: Scenario, config_path: str | Path, **overrides: Any) -> Scenario:
    """Any `scenario`, with the file in place of its `wrap`.

    `overrides` are those of `configured_scenario`.
    A `step` of its own is kept, and finds the `Accelerator` in `loop.extras["accelerator"]`.
    A `setup` of its own is kept too, and runs as it would under `accelerate launch`.
    """
    obstacle = functools.partial(model_parallel.obstacle, scenario)
    return _configured(scenario, read_config(config_path, obstacle=obstacle, **overrides))


def _configured(scenario: Scenario, config: LaunchConfig) -> Scenario:
    _require_classes(scenario, config)
    if scenario.origin and isinstance(scenario.wrap, Policy):
        # The config replaces the scenario's wrap policy, so that policy's notes no longer hold.
        obsolete = set(scenario.wrap.notes(_on_meta(scenario)))
        notes = tuple(note for note in scenario.origin.notes if note not in obsolete)
        scenario = replace(scenario, origin=replace(scenario.origin, notes=notes))
    notes = (*config.notes, *_default_classes_note(scenario, config), _NO_FILES)
    return _launched(scenario, replace(config, notes=notes), _units_by_size(scenario, config))


def _launched(scenario: Scenario, config: LaunchConfig, paths: wrapping.Paths | None) -> Scenario:
    """`scenario` with the library's set-up and step. `paths` replace the config's wrap policy."""
    is_trainer = config.kind == "trainer"
    set_up = training.set_up_trainer if is_trainer else training.set_up_accelerate
    step = training.trainer_step if is_trainer else training.accelerate_step

    def setup(model: nn.Module) -> tuple[Any, ...]:
        training.enter_launch(config)
        if scenario.setup:
            return scenario.setup(model)
        units = None if paths is None else wrapping.modules_at(paths, model)
        return set_up(scenario, config, model, units)

    def full_size(seq_len: int | None, batch_size: int | None, plain: bool = False) -> Scenario:
        own_ranks = _without_tensor_parallel(config) if plain else _for_dry_run(config)
        return _launched(_full(scenario, seq_len, batch_size, plain), own_ranks, None)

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


def _for_dry_run(config: LaunchConfig) -> LaunchConfig:
    config = config.for_dry_run()
    if config.mesh.tp == 1:
        return config
    notes = ["The model's tp_plan is applied with torch's tensor parallelism. Experts stay whole."]
    if reason := why_no_tensor_parallel():
        notes.append(f"To train so, use other versions or transformers' own mesh: {reason}.")
    return replace(config, notes=(*config.notes, *notes))


def _without_tensor_parallel(config: LaunchConfig) -> LaunchConfig:
    mesh, notes = config.dry_run_mesh.without("tp"), config.full_size_notes
    if mesh != config.dry_run_mesh:
        notes += (_NO_TENSOR_PARALLEL,)
    return replace(config, mesh=mesh, world_size=mesh.ranks, notes=notes)


def _require_classes(scenario: Scenario, config: LaunchConfig) -> None:
    if not config.settings.classes:
        return
    try:
        full, tiny = _on_meta(_full(scenario)), _on_meta(scenario)
        wrapping.require_classes(config.settings.classes, full, tiny)
    except BadInput as error:
        where = f"{config.classes_at}: " if config.classes_at else ""
        raise BadInput(where + error.cause, error.fix) from None


def _default_classes_note(scenario: Scenario, config: LaunchConfig) -> Iterator[str]:
    """Names the classes that accelerate wraps when the config names none."""
    if config.settings.wrap_policy == TRANSFORMER_WRAP and not config.settings.classes:
        model = _on_meta(scenario)
        present = {type(module).__name__ for module in model.modules()}
        listed = present.intersection(getattr(model, "_no_split_modules", None) or ())
        blocks = wrapping.block_classes(model)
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


def _full(
    scenario: Scenario, seq_len: int | None = None, size: int | None = None, plain: bool = False
) -> Scenario:
    """The full-size counterpart of a tiny scenario. Any other scenario is its own."""
    if scenario.origin and is_resizable(scenario.model):
        return scenario.origin.full_size(seq_len, size, plain)
    return scenario.origin.full_size(seq_len, size) if scenario.origin else scenario


def _on_meta(scenario: Scenario) -> nn.Module:
    with torch.device("meta"):
        return scenario.model()
