"""Reads the full-size config of a model type, a hub id or a folder. Never any weights."""

import copy
import json
import math
import tempfile
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

from shardcheck.errors import BadInput, closest, reason_of
from shardcheck.hf.hub import CONFIG_FILE, fetch_config
from shardcheck.shrink.layers import COUNTS

MOST_LAYERS = 1000
MOST_LABELS = 1_000_000
LARGEST_FILE = 16 * 2**20
"""In bytes. A config with 20,000 labels takes about one megabyte."""

_LIMITS = {"num_labels": MOST_LABELS, **dict.fromkeys(COUNTS, MOST_LAYERS)}

_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


def _sections(*sizes: int, **others: float) -> dict[str, Any]:
    """M-RoPE's frequencies for time, height and width, which these models default in their code."""
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": list(sizes)}
    if hasattr(PretrainedConfig, "rope_scaling"):  # From transformers 5, a name for all of these.
        return {"text_config": {"rope_parameters": rope | others}}
    return {"text_config": {"rope_scaling": rope, **others}}


MISSING_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "paddleocr_vl"), _sections(16, 24, 24)),
    **dict.fromkeys(
        ("glm4v", "glm46v", "glm4v_moe"), _sections(8, 12, 12, partial_rotary_factor=0.5)
    ),
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10_000.0}},
    },
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
}
"""Settings that a default config leaves empty although its model needs them, by model type.

They apply to a bare model type only: a saved config is taken as it is.
"""


def load_config(
    model: str, *, trust_remote_code: bool = False, **overrides: Any
) -> PretrainedConfig:
    try:
        file = _locate(model)
    except OSError as error:
        raise BadInput(f"{model} cannot be read: {error.strerror}.", "check the path.") from error
    settings = _read(file) if file else {"model_type": model, **MISSING_DEFAULTS.get(model, {})}
    _require_small_counts(settings | overrides)
    try:
        if trust_remote_code and file and "AutoConfig" in (settings.get("auto_map") or ()):
            source = file.parent if _path(model).exists() else model
            config: PretrainedConfig = AutoConfig.from_pretrained(source, trust_remote_code=True)
        elif file:
            _require_known_type(model, settings)
            config = _as_saved(settings)
        else:
            config = AutoConfig.for_model(**copy.deepcopy(settings))
        return _override(config, settings, overrides) if overrides else config
    except BadInput:
        raise
    except Exception as error:  # each config class validates in its own way
        what = f"the config of {model}" if file or overrides else f"a default {model} config"
        raise BadInput(
            f"transformers cannot make {what}: {reason_of(error)[:400]}",
            "correct the config." if file or overrides else "give a hub id or a folder instead.",
        ) from error


def _as_saved(settings: dict[str, Any]) -> PretrainedConfig:
    """Has transformers load a clean copy of the file, since it refuses a byte-order mark."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(json.dumps(settings))
        config: PretrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def _path(model: str) -> Path:
    return Path(model).expanduser() if model.startswith("~/") else Path(model)


def _locate(model: str) -> Path | None:
    """The config file, or None for a model type."""
    path = _path(model)
    if model and (path / CONFIG_FILE).is_file():
        return path / CONFIG_FILE
    if model in CONFIG_MAPPING:
        return None
    if path.is_file():
        return path
    if model and path.is_dir():
        raise BadInput(
            f"The folder {model} has no {CONFIG_FILE}.",
            "give the folder that `save_pretrained` wrote; for an adapter, its base model.",
        )
    if path.is_absolute() or model.startswith(".") or model.count("/") > 1:
        raise BadInput(f"There is no folder {model}.", "check the path.")
    # The oldest hub ids, such as roberta-base, have no owner.
    if "/" in model or model.partition("-")[0] in CONFIG_MAPPING:
        return fetch_config(model)
    fix = "give a type such as llama, a hub id as OWNER/NAME, or a folder with a config.json."
    if guess := closest(model, CONFIG_MAPPING.keys()):
        fix = f"did you mean {guess}? A hub id looks like OWNER/NAME."
    raise BadInput(f"{model!r} is not a model type of transformers, nor a folder.", fix)


def _read(file: Path) -> dict[str, Any]:
    fix = f"give the {CONFIG_FILE} of a transformers model, or its folder."
    try:
        if file.stat().st_size > LARGEST_FILE:
            raise BadInput(f"{file} is too large to be a model's config.", fix)
        settings = json.loads(file.read_bytes(), object_hook=_with_infinities)
    except BadInput:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{file} cannot be read as JSON: {error}.", fix) from error
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise BadInput(f"{file} names no `model_type`.", fix)
    return settings


def _with_infinities(value: dict[str, Any]) -> Any:
    """transformers saves the floats that JSON lacks as `{"__float__": "Infinity"}`."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value


def _require_small_counts(settings: dict[str, Any], prefix: str = "") -> None:
    """Refuses huge counts first: a config class allocates an entry for each layer and label."""
    for name, value in settings.items():
        if isinstance(value, dict) and name != "label2id":  # A label may be called "depth".
            _require_small_counts(value, f"{prefix}{name}.")
        elif isinstance(value, int | float) and value > _LIMITS.get(name, math.inf):
            raise BadInput(
                f"The model's {prefix}{name} is {value:,}, which is more than a check builds.",
                f"set it to at most {_LIMITS[name]:,}.",
            )


def _require_known_type(model: str, settings: dict[str, Any]) -> None:
    if (model_type := settings["model_type"]) in CONFIG_MAPPING:
        return
    if settings.get("auto_map"):
        raise BadInput(
            f"{model} brings its own code, which would run on this machine.",
            "read that code, then pass --trust-remote-code.",
        )
    guess = closest(model_type, CONFIG_MAPPING.keys())
    raise BadInput(
        f"{model} is of type {model_type!r}, which this version of transformers does not know.",
        "upgrade transformers" + (f", unless you meant {guess}." if guess else "."),
    )


def _override(
    config: PretrainedConfig, settings: dict[str, Any], overrides: dict[str, Any]
) -> PretrainedConfig:
    known = {*dir(config), *config.attribute_map, "attn_implementation", "experts_implementation"}
    for name in sorted(overrides.keys() - known):
        guess = closest(name, config.to_dict())
        raise BadInput(
            f"{type(config).__name__} has no setting {name!r}.",
            f"did you mean {guess}?" if guess else "remove it.",
        )
    # The config is built anew, so that values which the class derives follow the overrides.
    renamed = {config.attribute_map.get(name, name): value for name, value in overrides.items()}
    replaced = {"model_type"} | ({"id2label", "label2id"} if "num_labels" in overrides else set())
    kept = {name: value for name, value in settings.items() if name not in replaced}
    kept["name_or_path"] = config.name_or_path
    return type(config)(**copy.deepcopy(kept) | renamed)
