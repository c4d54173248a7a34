"""The two formats of config, accelerate's YAML and Trainer's JSON, and edits to their data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import accelerate
import transformers

from shardcheck.errors import BadInput
from shardcheck.hf.config import launcher, settings, trainer
from shardcheck.hf.config.document import Document, Key
from shardcheck.hf.config.settings import SIZE_WRAP, TRANSFORMER_WRAP, Data, Settings

REMOVED = object()
"""Stands for an absent key: `value_at` returns it, and `edited` removes the key when given it."""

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
"""The keys by which a file is told to be Trainer's, for whichever version it was written."""

_STRATEGY_BY_RESHARDING = {"TRUE": "FULL_SHARD", "FALSE": "SHARD_GRAD_OP"}


@dataclass(frozen=True)
class ConfigFormat:
    """What differs between an accelerate config and a Trainer `fsdp_config`."""

    name: Literal["accelerate", "trainer"]
    library: str
    """The library's name in messages."""
    release: str
    """The installed package and its version, on which the reading of a file depends."""
    fsdp2_since: str
    """The first release in which a file can choose FSDP2."""
    derive: Callable[[Data], Settings]
    """Asks the library for the settings, and raises whatever the library raises."""
    block: Key
    """The path of the mapping that holds the FSDP keys; empty for the top level."""
    known_keys: Callable[[], Collection[str]]
    """Lists the FSDP keys that the installed library knows."""

    def knows(self, name: str) -> bool:
        """Whether the installed library has this FSDP setting, with or without the prefix."""
        return not {name, f"fsdp_{name}"}.isdisjoint(self.known_keys())

    def attempt(self, data: Data) -> Settings | Exception:
        """Like `derive`, but returns the library's exception."""
        try:
            return self.derive(data)
        except Exception as error:
            return error

    def with_flags(
        self, data: Data, fsdp: int | None, wrap: Sequence[str] = (), min_params: int | None = None
    ) -> Data:
        """A copy of `data` in which the command line's flags replace the file's values."""
        values: dict[str, object] = {}
        if fsdp is not None and self.knows("version"):
            values["version"] = fsdp
            data = self._resharding_as_in(fsdp, data)
        elif fsdp == 2:
            fix = f"leave out --fsdp 2, or upgrade to {self.fsdp2_since} or newer."
            raise BadInput(f"{self.release} cannot take FSDP2 from a config.", fix)
        if min_params is not None:
            values |= {"auto_wrap_policy": SIZE_WRAP, "min_num_params": min_params}
        if wrap:
            values["auto_wrap_policy"] = TRANSFORMER_WRAP
            values["transformer_layer_cls_to_wrap"] = ",".join(wrap)
        if "auto_wrap_policy" in values and not self.knows("auto_wrap_policy"):
            # This Trainer chooses the policy by which of the two keys is there.
            values = {"min_num_params": REMOVED, "transformer_layer_cls_to_wrap": REMOVED} | values
            values["auto_wrap_policy"] = REMOVED
        for name, value in values.items():
            data = edited(data, (*self.block, name), REMOVED)
            data = edited(data, (*self.block, f"fsdp_{name}"), value)
        return data

    def _resharding_as_in(self, version: int, data: Data) -> Data:
        """Translates `reshard_after_forward`: a strategy under FSDP1, a boolean under FSDP2."""
        table = _STRATEGY_BY_RESHARDING if version == 1 else launcher.reshards_by_strategy()
        for name in ("reshard_after_forward", "fsdp_reshard_after_forward"):
            key = (*self.block, name)
            meant = table.get(str(value_at(data, key)).upper())
            if meant is not None:
                data = edited(data, key, meant)
        return data


ACCELERATE = ConfigFormat(
    name="accelerate",
    library="accelerate",
    release=f"accelerate {accelerate.__version__}",
    fsdp2_since="accelerate 1.6",
    derive=settings.accelerate_settings,
    block=("fsdp_config",),
    known_keys=lambda: launcher.launcher_options("fsdp_", "parallelism_"),
)
TRAINER = ConfigFormat(
    name="trainer",
    library="Trainer",
    release=f"transformers {transformers.__version__}",
    fsdp2_since="transformers 5",
    derive=settings.trainer_settings,
    block=(),
    known_keys=trainer.known_keys,
)


def format_of(document: Document) -> ConfigFormat:
    """Tells the format by the file's keys, and refuses files of any other kind."""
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
    if data.keys() & {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}:
        fix = "shardcheck checks FSDP: give an accelerate YAML or a Trainer fsdp_config JSON."
        raise BadInput(f"{name} looks like a DeepSpeed config, not an FSDP config.", fix)
    if data.keys() & {"model_type", "architectures"}:
        fix = "pass its folder to --model, and the FSDP config to --config."
        raise BadInput(f"{name} looks like a model's config, not an FSDP config.", fix)
    if data.keys() & {"fsdp", "base_model", "model_name_or_path", "output_dir", "learning_rate"}:
        fix = "give the accelerate YAML that launches it, or save its fsdp_config as a JSON file."
        raise BadInput(f"{name} looks like a training recipe, not an FSDP config.", fix)
    if data.keys() & {"fsdp_config", "num_processes"}:
        return ACCELERATE
    # `version` is a key of Trainer's, but also of many unrelated files.
    keys = {str(key) for key in data} - {"version"}
    if not keys or any(key.startswith("fsdp_") or key in _TRAINER_KEYS for key in keys):
        if document.is_json:
            return TRAINER
        raise BadInput(
            f"{name} holds FSDP keys alone, in YAML, which neither accelerate nor Trainer reads.",
            "for accelerate, indent them under `fsdp_config:` and add `distributed_type: FSDP`; "
            "for Trainer, save them as JSON.",
        )
    raise BadInput(f"{name} is neither an accelerate config nor a Trainer fsdp_config.", fix)


def value_at(data: Data, key: Key) -> Any:
    """The value at `key`, or `REMOVED` if there is none."""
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
