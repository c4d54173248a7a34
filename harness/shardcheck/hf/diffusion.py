"""Monkey-patches diffusers: to size a model before it loads, or to load a tiny or empty one."""

import inspect
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardcheck.hf.quantisation import QUANTISED, quantising
from shardcheck.hf.shrink.diffusion import tiny_settings
from shardcheck.patching import Function, patch, when_imported
from shardcheck.shrink.rules import ConfigDict
from shardcheck.shrink.shrinker import Shrinker, as_from_a_checkpoint

_LOCATING = ("cache_dir", "local_files_only", "revision", "token")
"""The arguments of `from_pretrained` that say where a repository is."""
_OF_FILES = (*_LOCATING, "subfolder", "use_safetensors", "variant")
_WEIGHTS = ("bin", "ckpt", "gguf", "h5", "msgpack", "onnx*", "pb", "pt", "pth", "safetensors")
WEIGHT_FILES = tuple(f"*.{suffix}" for suffix in _WEIGHTS)


def weigh_before_loading(model_class: type, weigh: Callable[[str, nn.Module], None]) -> None:
    """Calls `weigh` with each pretrained model's name and a copy of it on the meta device."""

    def from_pretrained(load: Function, cls: Any, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs["pretrained_model_name_or_path"]
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                on_meta = cls.from_config(_config_of(cls, name, kwargs))
            # diffusers' own `to` warns of any cast.
            nn.Module.to(on_meta, kwargs.get("dtype") or kwargs.get("torch_dtype") or torch.float32)
        except Exception:
            # The real loader will say what is wrong, if anything is.
            return load(cls, *args, **kwargs)
        weigh(_title(name, kwargs), on_meta)
        return load(cls, *args, **kwargs)

    patch(model_class, "from_pretrained", from_pretrained)


def shrink_diffusers(model_class: type, shrinker: Shrinker, encodes_text: bool) -> None:
    """Makes every model tiny, be it loaded alone, loaded in a pipeline, or built from a config.

    Without `encodes_text` the script's text embeddings are data, and so keep their width.
    """

    def tiny_arguments(settings: ConfigDict) -> ConfigDict:
        return tiny_settings(settings, shrinker.widths)

    def load_model(load: Function, cls: Any, *args: Any, **kwargs: Any) -> Any:
        from diffusers import BitsAndBytesConfig

        name = args[0] if args else kwargs.pop("pretrained_model_name_or_path")
        if encodes_text:
            _shrink_text_encoders(name, kwargs)
        config = _config_of(cls, name, kwargs)
        saved_quantisation = config.pop(QUANTISED, None)
        with as_from_a_checkpoint(), shrinker.paused(False):
            tiny = cls.from_config(config)
        if tiny not in shrinker.full_sizes:  # It is small as it is, as are the script's own saves.
            return load(cls, name, **kwargs)
        wanted = saved_quantisation or kwargs.get(QUANTISED)
        left_out = {*_OF_FILES, *config, QUANTISED}
        kept = {key: value for key, value in kwargs.items() if key not in left_out}
        kept |= quantising(wanted, BitsAndBytesConfig, shrinker.note)
        # The real loader still sets eval mode and the dtypes, and quantises.
        with tempfile.TemporaryDirectory() as folder, shrinker.paused():
            tiny.save_pretrained(folder)
            with torch.random.fork_rng(devices=[]):
                loaded = load(cls, folder, **kept)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.register_to_config(_name_or_path=name)
        shrinker.replaced(
            _title(name, kwargs), model, tiny.num_parameters(), shrinker.full_sizes[tiny]
        )
        return loaded

    shrinker.module_classes[model_class] = tiny_arguments
    patch(model_class, "from_pretrained", load_model)
    when_imported("diffusers.pipelines.pipeline_utils", _fetch_no_weights)


def load_without_weights(model_class: type, on_load: Callable[[], None]) -> None:
    """Makes `from_pretrained` read only a config. This is for a dry run, where tensors are free."""

    def load_model(_load: Function, cls: Any, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs["pretrained_model_name_or_path"]
        on_load()
        config = _config_of(cls, name, kwargs)
        config.pop(QUANTISED, None)
        model = cls.from_config(config)
        model.register_to_config(_name_or_path=name)
        nn.Module.to(model, kwargs.get("dtype") or kwargs.get("torch_dtype") or torch.float32)
        return (model.eval(), {}) if kwargs.get("output_loading_info") else model.eval()

    patch(model_class, "from_pretrained", load_model)
    when_imported("diffusers.pipelines.pipeline_utils", _fetch_no_weights)


def _config_of(cls: Any, name: Any, kwargs: ConfigDict) -> ConfigDict:
    """The config that `cls.from_pretrained(name, **kwargs)` would use."""
    where = {key: kwargs[key] for key in (*_LOCATING, "subfolder") if key in kwargs}
    own = inspect.signature(cls.__init__).parameters.keys() & kwargs.keys()
    return {**cls.load_config(name, **where), **{key: kwargs[key] for key in own}}


def _title(name: Any, kwargs: ConfigDict) -> str:
    return f"{name}/{kwargs['subfolder']}" if kwargs.get("subfolder") else str(name)


def _shrink_text_encoders(name: Any, kwargs: ConfigDict) -> None:
    """Loads the configs of the pipeline's text encoders, which the script may load only later."""
    from diffusers import DiffusionPipeline

    pipeline = name if kwargs.get("subfolder") or not Path(name).is_dir() else Path(name).parent
    where = {key: kwargs[key] for key in _LOCATING if key in kwargs}
    with suppress(ImportError, OSError):  # The model may belong to no pipeline.
        # The configs are patched once the models are imported.
        from transformers import AutoConfig, modeling_utils  # noqa: F401

        for part in DiffusionPipeline.load_config(pipeline, **where):
            if part.startswith("text_encoder"):
                with suppress(OSError, ValueError):  # The pipeline lists absent parts too.
                    AutoConfig.from_pretrained(pipeline, subfolder=part, **where)


def _fetch_no_weights(pipeline_utils: Any) -> None:
    def download(_real: Function, _cls: Any, pretrained_model_name: str, **kwargs: Any) -> Any:
        where = {key: kwargs[key] for key in _LOCATING if key in kwargs}
        return pipeline_utils.snapshot_download(
            pretrained_model_name, ignore_patterns=list(WEIGHT_FILES), **where
        )

    def from_pretrained(load: Function, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("variant", None)  # A pipeline insists on finding the variant's weights.
        return load(*args, **kwargs)

    patch(pipeline_utils.DiffusionPipeline, "download", download)
    patch(pipeline_utils.DiffusionPipeline, "from_pretrained", from_pretrained)
