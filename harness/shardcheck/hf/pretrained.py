"""Monkey-patches `from_pretrained`: to size a model first, or to load a tiny or an empty one."""

import copy
import functools
import inspect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

from shardcheck.errors import BadInput
from shardcheck.hf.quantisation import QUANTISED, quantising
from shardcheck.hf.shrink.config import configs_in, shrink_config
from shardcheck.patching import Function, converting, patch
from shardcheck.shrink.overrides import Overrides
from shardcheck.shrink.rules import ConfigDict
from shardcheck.shrink.shrinker import Shrinker, as_from_a_checkpoint

_TINY = "shrunk_by_shardcheck"
"""The attribute that marks a tiny config. `save_pretrained` keeps it, so it marks checkpoints."""
_LOADER_ONLY = frozenset(
    {"config", "distributed_config", "dtype", "state_dict", "torch_dtype", QUANTISED}
)
"""Arguments of a model's `from_pretrained` that are not passed on to its config."""
_OF_FILES = frozenset(
    {"from_flax", "from_tf", "gguf_file", "state_dict", "subfolder", "use_safetensors", "variant"}
)
"""Those that choose among the real checkpoint's files."""
_UNQUANTISED = "Only bitsandbytes' quantisation is modelled, so the real weights take less memory."


def weigh_before_loading(weigh: Callable[[str, nn.Module], None]) -> None:
    """Calls `weigh` with each pretrained model's name and a copy of it on the meta device."""

    def from_pretrained(load: Function, cls: Any, *args: Any, **kwargs: Any) -> Any:
        name, rest = _split_name(args, kwargs)
        try:
            config = _config_of(cls, name, kwargs)
            on_meta = _on_meta(cls, config, rest, kwargs).to(_dtype_of(config, kwargs))
        except Exception:
            # The real loader will say what is wrong, if anything is.
            return load(cls, name, *rest, **kwargs)
        weigh(str(name), on_meta)
        return load(cls, name, *rest, **kwargs)

    patch(PreTrainedModel, "from_pretrained", from_pretrained)


def shrink_pretrained(shrinker: Shrinker) -> None:
    """Makes `from_pretrained` return tiny configs, and tiny models with random weights.

    Configs shrink too, so that a layer which the script sizes by a config fits the model. One that
    the script writes itself shrinks when a model is built from it.
    """
    shrunk: dict[str, PretrainedConfig] = {}
    real_sizes: dict[tuple[str | None, type], ConfigDict] = {}

    def tiny(config: PretrainedConfig) -> PretrainedConfig:
        if getattr(config, _TINY, False):
            return config
        key = f"{config.name_or_path}{config.to_json_string()}"
        if key not in shrunk:
            try:
                shrunk[key] = _shrink(config, shrinker.overrides)
            except BadInput as error:
                fix = "correct a size with --shrink-set NAME=VALUE, or use a small model."
                shrinker.refuse(BadInput(error.cause, fix))
            shrinker.widths |= _output_widths(config, shrunk[key])
            shrinker.shrunk()
        after = vars(shrunk[key])
        real_sizes[config.name_or_path, type(config)] = {
            name: value for name, value in vars(config).items() if after.get(name, value) != value
        }
        return copy.deepcopy(shrunk[key])

    def both_sizes(config: PretrainedConfig) -> tuple[ConfigDict, ConfigDict]:
        after = vars(tiny(config))
        return vars(config) | real_sizes.get((config.name_or_path, type(config)), {}), after

    def load_config(load: Function, *args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        return (tiny(loaded[0]), *loaded[1:]) if isinstance(loaded, tuple) else tiny(loaded)

    def load_model(load: Function, cls: Any, *args: Any, **kwargs: Any) -> Any:
        name, rest = _split_name(args, kwargs)
        with shrinker.paused():
            if name is None or _is_tiny_checkpoint(Path(name, kwargs.get("subfolder") or "")):
                return load(cls, name, *rest, **kwargs)
            config = copy.copy(tiny(_config_of(cls, name, kwargs)))
            given = kwargs.pop(QUANTISED, None)
            wanted = vars(config).pop(QUANTISED, None) or given
            kwargs |= quantising(wanted, BitsAndBytesConfig, shrinker.note)
            loaded = _load_random(load, cls, config, rest, kwargs)
        full = copy.copy(config)
        vars(full).update(both_sizes(config)[0])
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(name)
        build = functools.partial(_build, cls, full, rest, kwargs)
        shrinker.replaced(str(name), model, model.num_parameters(), build)
        return loaded

    def from_config(build: Function, cls: Any, config: PretrainedConfig, **kwargs: Any) -> Any:
        # transformers 4 builds from a copy, which would leave the script's own config large.
        if not shrinker.is_paused:
            vars(config).update(vars(tiny(config)))
        return build(cls, config, **kwargs)

    shrinker.config_classes[PretrainedConfig] = both_sizes
    patch(AutoConfig, "from_pretrained", load_config)
    patch(PretrainedConfig, "from_pretrained", load_config)
    patch(PreTrainedModel, "from_pretrained", load_model)
    patch(PreTrainedModel, "_from_config", from_config)


def load_without_weights(on_load: Callable[[], None], note: Callable[[str], None]) -> None:
    """Makes `from_pretrained` read only a config. This is for a dry run, where tensors are free.

    The real loader still sets eval mode, the dtype and the ties, quantises and shards.
    """

    def load_model(load: Function, cls: Any, *args: Any, **kwargs: Any) -> Any:
        name, rest = _split_name(args, kwargs)
        if name is None:
            return load(cls, name, *rest, **kwargs)
        on_load()
        config = copy.copy(_config_of(cls, name, kwargs))
        given = kwargs.pop(QUANTISED, None)
        wanted = vars(config).pop(QUANTISED, None) or given
        kwargs |= quantising(wanted, BitsAndBytesConfig, note, _UNQUANTISED)
        with torch.device("cpu"):
            weights = _without_aliases(_build(cls, config, rest, kwargs))
        loaded = load(cls, None, *rest, state_dict=weights, **_loader_arguments(config, kwargs))
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(name)
        return loaded

    patch(PreTrainedModel, "from_pretrained", load_model)


def replace_flash_attention(note: Callable[[str], None]) -> None:
    def without_flash(requested: str | None) -> str | None:
        if "flash" not in (requested or ""):
            return requested
        note("Flash attention was replaced with SDPA.")
        return None  # This means SDPA, or eager attention for a model without it.

    def choose(real: Function, cls: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        config._attn_implementation = without_flash(config._attn_implementation_internal)
        if kwargs.pop("use_flash_attention_2", False):
            without_flash("flash_attention_2")
        return real(cls, config, *args, **kwargs)

    if hasattr(PreTrainedModel, "_autoset_attn_implementation"):  # Until transformers 4.53.
        patch(PreTrainedModel, "_autoset_attn_implementation", choose)
    else:
        attention = converting(1, "attn_implementation", without_flash)
        patch(PreTrainedModel, "_check_and_adjust_attn_implementation", attention)


def _shrink(config: PretrainedConfig, overrides: Overrides) -> PretrainedConfig:
    # On transformers 4, the public name reads "eager" where nothing was chosen.
    attention, config = config._attn_implementation_internal, copy.deepcopy(config)
    config._attn_implementation = None
    quantisation = vars(config).pop(QUANTISED, None)
    with torch.random.fork_rng(devices=[]):
        tiny = shrink_config(config, keep_inputs=True, overrides=overrides)
    tiny._attn_implementation, tiny.name_or_path = attention, config.name_or_path
    if quantisation:
        tiny.quantization_config = quantisation
    for part in configs_in(tiny):
        setattr(part, _TINY, True)
    return tiny


def _output_widths(full: PretrainedConfig, tiny: PretrainedConfig) -> dict[int, int]:
    widths = {}
    for before, after in zip(configs_in(full), configs_in(tiny), strict=False):
        for name in ("hidden_size", "projection_dim"):
            if type(width := getattr(before, name, None)) is int:
                widths[width] = getattr(after, name, width)
    return widths


def _load_random(
    load: Function, cls: Any, config: PretrainedConfig, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Passes a checkpoint of random weights through the real loader.

    The loader still sets eval mode, the dtype and the ties, quantises, and decides which ranks get
    weights.
    """
    with as_from_a_checkpoint():
        weights = _without_aliases(_build(cls, config, args, kwargs))
    with tempfile.TemporaryDirectory() as folder:
        # `save_pretrained` would write on rank 0 alone, and wait for the others.
        config.to_json_file(Path(folder, "config.json"))
        save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
        return load(cls, folder, *args, **_loader_arguments(config, kwargs))


def _loader_arguments(config: PretrainedConfig, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained` that still apply with this config, and without the real files."""
    kept: dict[str, Any] = {"adapter_kwargs": {}, "config": config}
    for key, value in kwargs.items():
        if not (key in kept or key in _OF_FILES or _is_config_key(key, config)):
            kept[key] = value
    return kept


def _without_aliases(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """A checkpoint holds a tied weight once. Given both names, a loader may leave them untied."""
    weights = model.state_dict(keep_vars=True)
    aliases = getattr(model, "all_tied_weights_keys", ())
    names: dict[int, str] = {}
    for name in sorted(weights, key=lambda name: name in aliases):
        names.setdefault(id(weights[name]), name)
    contiguous = torch.contiguous_format
    return {name: weights[name].data.clone(memory_format=contiguous) for name in names.values()}


def _split_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The model's name and the other positional arguments. Removes the name from `kwargs`."""
    return (args[0], args[1:]) if args else (kwargs.pop("pretrained_model_name_or_path"), ())


def _config_of(cls: Any, name: Any, kwargs: dict[str, Any]) -> PretrainedConfig:
    """The config that `cls.from_pretrained(name, **kwargs)` would use."""
    given = kwargs.get("config")
    if isinstance(given, PretrainedConfig):
        return given
    rest = {key: value for key, value in kwargs.items() if key not in _LOADER_ONLY}
    config, _unused = cls.config_class.from_pretrained(
        given or name, return_unused_kwargs=True, **rest
    )
    return config  # type: ignore[no-any-return]


def _is_config_key(key: str, config: PretrainedConfig) -> bool:
    """Whether loading the config has used up this argument."""
    return key not in _LOADER_ONLY and hasattr(config, key)


def _build(cls: Any, config: PretrainedConfig, args: Any, kwargs: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    config._attn_implementation = None
    own = inspect.signature(cls.__init__).parameters.keys() - {"config", "kwargs"}
    return cls(config, *args, **{key: kwargs[key] for key in own & kwargs.keys()})


def _on_meta(cls: Any, config: PretrainedConfig, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return _build(cls, config, args, kwargs)


def _dtype_of(config: PretrainedConfig, kwargs: dict[str, Any]) -> Any:
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    if dtype == "auto" or not (dtype or transformers.__version__.startswith("4.")):
        dtype = vars(config).get("dtype") or vars(config).get("torch_dtype")
    dtype = dtype or torch.float32
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _is_tiny_checkpoint(folder: Path) -> bool:
    file = folder / "config.json"
    return file.is_file() and _TINY in json.loads(file.read_text())
