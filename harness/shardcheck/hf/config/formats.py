"""The two kinds of config, and how to tell them from other files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardcheck.errors import BadInput
from shardcheck.hf.config import launcher
from shardcheck.hf.config.document import Document, Key
from shardcheck.hf.config.settings import (
    SIZE_WRAP,
    TRANSFORMER_WRAP,
    Data,
    Derive,
    Settings,
    accelerate_settings,
    trainer_settings,
)

REMOVED = object()
"""The value that makes `edited` remove a key."""

_TRAINER_KEYS = (
    "version",
    "reshard_after_forward",
    "cpu_offload",
    "activation_checkpointing",
    "cpu_ram_efficient_loading",
    "state_dict_type",
    "auto_wrap_policy",
    "transformer_layer_cls_to_wrap",
    "min_num_params",
    "backward_prefetch",
    "forward_prefetch",
    "use_orig_params",
    "sync_module_states",
    "limit_all_gathers",
    "xla",
)

_RESHARDING: Mapping[int, Mapping[str, object]] = {
    1: {"TRUE": "FULL_SHARD", "FALSE": "SHARD_GRAD_OP"},
    2: launcher.RESHARDS_BY_STRATEGY,
}

_OTHER_FILES = (
    (
        {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"},
        "a DeepSpeed config",
        "shardcheck checks FSDP: give an accelerate YAML or a Trainer fsdp_config JSON.",
    ),
    (
        {"model_type", "architectures"},
        "a model's config",
        "pass its folder to --model, and the FSDP config to --config.",
    ),
    (
        {"fsdp", "base_model", "model_name_or_path", "output_dir", "learning_rate"},
        "a training recipe",
        "give the accelerate YAML that launches it, or save its fsdp_config as a JSON file.",
    ),
)


@dataclass(frozen=True)
class Kind:
    name: Literal["accelerate", "trainer"]
    library: str
    derive: Derive
    block: Key
    """Where the FSDP keys are."""
    known_keys: Callable[[], Collection[str]]
    """The spellings of those keys, for suggestions."""

    def attempt(self, data: Data) -> Settings | Exception:
        try:
            return self.derive(data)
        except Exception as error:
            return error

    def with_flags(
        self, data: Data, fsdp: int | None, wrap: Sequence[str] = (), min_params: int | None = None
    ) -> Data:
        values: dict[str, object] = {}
        if fsdp is not None:
            values["version"] = fsdp
            data = self._resharding_as_in(fsdp, data)
        if min_params is not None:
            values |= {"auto_wrap_policy": SIZE_WRAP, "min_num_params": min_params}
        if wrap:
            values["auto_wrap_policy"] = TRANSFORMER_WRAP
            values["transformer_layer_cls_to_wrap"] = ",".join(wrap)
        for name, value in values.items():
            data = edited(data, (*self.block, name), REMOVED)
            data = edited(data, (*self.block, f"fsdp_{name}"), value)
        return data

    def _resharding_as_in(self, version: int, data: Data) -> Data:
        """The one key whose values differ between versions: a strategy, or a boolean."""
        for name in ("reshard_after_forward", "fsdp_reshard_after_forward"):
            key = (*self.block, name)
            meant = _RESHARDING[version].get(str(value_at(data, key)).upper())
            data = data if meant is None else edited(data, key, meant)
        return data


ACCELERATE = Kind(
    "accelerate",
    "accelerate",
    accelerate_settings,
    ("fsdp_config",),
    lambda: [*launcher.launcher_options("fsdp_"), *launcher.launcher_options("parallelism_")],
)
TRAINER = Kind("trainer", "Trainer", trainer_settings, (), lambda: _TRAINER_KEYS)


def kind_of(document: Document) -> Kind:
    data, name = document.data, document.path
    fix = (
        "give an accelerate YAML, as `accelerate config` writes it, or a Trainer fsdp_config JSON."
    )
    if not isinstance(data, dict):
        what = "is empty" if data is None else "holds no keys and values"
        raise BadInput(f"{name} {what}, so it is no FSDP config.", fix)
    if data.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise BadInput(f"{name} launches a SageMaker job, which shardcheck cannot check.", fix)
    if data.keys() & {"distributed_type", "compute_environment"}:
        return ACCELERATE
    for signs, what, advice in _OTHER_FILES:
        if data.keys() & signs:
            raise BadInput(f"{name} looks like {what}, not an FSDP config.", advice)
    if data.keys() & {"fsdp_config", "num_processes"}:
        return ACCELERATE
    if _has_trainer_keys({str(key) for key in data}):
        if document.is_json:
            return TRAINER
        raise BadInput(
            f"{name} holds FSDP keys alone, in YAML, which neither accelerate nor Trainer reads.",
            "for accelerate, indent them under `fsdp_config:` and add `distributed_type: FSDP`; "
            "for Trainer, save them as JSON.",
        )
    raise BadInput(f"{name} is neither an accelerate config nor a Trainer fsdp_config.", fix)


def _has_trainer_keys(keys: set[str]) -> bool:
    # Many a file has a `version`.
    return keys <= {"version"} or any(
        key.startswith("fsdp_") or key in _TRAINER_KEYS for key in keys - {"version"}
    )


def keys_of(data: Data) -> list[Key]:
    """The keys that hold a value, at the top and in its blocks."""
    keys: list[Key] = []
    for name, value in data.items():
        is_block = isinstance(value, dict) and value
        keys += [(name, inner) for inner in value] if is_block else [(name,)]
    return keys


def value_at(data: Data, key: Key) -> Any:
    """`REMOVED` if there is none."""
    value: Any = data
    for name in key:
        value = value.get(name, REMOVED) if isinstance(value, Mapping) else REMOVED
    return value


def edited(data: Data, key: Key, value: object) -> Data:
    """A copy of `data` with `value` at `key`."""
    name, *rest = key
    if rest:
        block = data.get(name)
        return {**data, name: edited(block if isinstance(block, dict) else {}, tuple(rest), value)}
    if value is REMOVED:
        return {other: kept for other, kept in data.items() if other != name}
    return {**data, name: value}
