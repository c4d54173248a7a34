"""Builds a transformers model with random weights, from a config and a task."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from shardcheck.hf.kernels import drop_foreign_kernels
from shardcheck.hf.lora import Lora, add_adapters
from shardcheck.hf.shrink.config import configs_in
from shardcheck.hf.tasks import TASKS
from shardcheck.hf.weights import DTYPES, Weights, pack_linear_layers
from shardcheck.scenario import Resizable

try:
    from transformers.initialization import no_init_weights
except ImportError:  # transformers 4
    from transformers.modeling_utils import no_init_weights  # type: ignore[attr-defined,no-redef]


@dataclass(frozen=True)
class Architecture(Resizable):
    config: PretrainedConfig
    task: str
    lora: Lora | None = None
    trust_remote_code: bool = False
    weights: Weights = field(default_factory=Weights)

    def build(self) -> nn.Module:
        """The model in train mode."""
        if torch.empty(1).untyped_storage().device.type == "meta":  # Also true in FakeTensorMode.
            with no_init_weights():  # Some initialisers read tensor values.
                model = self._construct()
            model.tie_weights()
        else:
            model = self._construct()
            _fill_zero_matrices(model)
        if self.weights.packed:
            pack_linear_layers(model)
        trained: nn.Module = add_adapters(model, self.task, self.lora) if self.lora else model
        return trained.train()

    def _construct(self) -> Any:
        return TASKS[self.task].auto_class.from_config(
            copy.deepcopy(self.config),  # models write to their config
            dtype=DTYPES[self.weights.dtype],
            trust_remote_code=self.trust_remote_code,
        )

    def on_meta(self) -> nn.Module:
        with torch.device("meta"):
            return self.build()


def _fill_zero_matrices(model: nn.Module) -> None:
    """Randomises zero-initialised matrices, which would zero the gradients of earlier layers."""
    for parameter in model.parameters():
        if parameter.ndim == 2 and not parameter.any():
            nn.init.normal_(parameter, std=0.02)


def for_training(config: PretrainedConfig, task: str) -> PretrainedConfig:
    """A copy of `config` with what a training script sets, or takes from its tokenizer."""
    config = copy.deepcopy(config)
    for part in configs_in(config):
        if hasattr(part, "use_cache"):
            part.use_cache = False
        if hasattr(part, "use_mamba_kernels"):  # transformers 4 raises if they are missing.
            part.use_mamba_kernels = False
        part.return_dict = True
        drop_foreign_kernels(part)
        vars(part).pop("quantization_config", None)
    config.architectures = config.architectures or []
    if task == "sequence-classification" or config.is_encoder_decoder:
        _set_if_missing(config, "pad_token_id", 0)
    if config.is_encoder_decoder:
        _set_if_missing(config, "decoder_start_token_id", config.pad_token_id)
    if task == "causal-lm" and hasattr(config, "is_decoder"):
        config.is_decoder = True  # or BERT would see the tokens that it is to predict
    if languages := getattr(config, "languages", None):
        _set_if_missing(config, "default_language", languages[0])
    return config


def _set_if_missing(config: PretrainedConfig, name: str, default: object) -> None:
    text = config.get_text_config(decoder=True)
    for part in (text, config):
        if getattr(part, name, None) is None:
            setattr(part, name, getattr(text, name, None) or default)
