"""LoRA adapters from peft, and the units that peft's wrap policy gives them."""

import importlib.util
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardcheck.errors import BadInput, closest
from shardcheck.hf.weights import PackedLinear
from shardcheck.options import require_count
from shardcheck.parallel.wrapping import block_classes, modules_of, modules_selected

PEFT_TASKS = {
    "causal-lm": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "sequence-classification": "SEQ_CLS",
}


ALL_LINEAR = "all-linear"
_MOST_RANK = 4096


@dataclass(frozen=True)
class Lora:
    rank: int = 8
    targets: tuple[str, ...] = ()
    """Names of layers, or `ALL_LINEAR` alone. By default, peft's choice for the architecture."""

    def __post_init__(self) -> None:
        require_count("dimensions in a LoRA adapter", self.rank, _MOST_RANK)
        if importlib.util.find_spec("peft") is None:
            raise BadInput("LoRA needs peft, which is not installed.", "pip install peft.")


def require_targets(lora: Lora, model: nn.Module) -> None:
    """peft silently skips a name that matches nothing, as long as another one matches."""
    if lora.targets == (ALL_LINEAR,):
        return
    kinds = (nn.Linear, nn.Embedding, nn.Conv2d, Conv1D)
    paths = [path for path, module in model.named_modules() if isinstance(module, kinds)]
    for target in lora.targets:
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            names = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
            guess = closest(target, names)
            raise BadInput(
                f"{type(model).__name__} has no layer {target} for LoRA.",
                f"did you mean {guess}?"
                if guess
                else f"give {ALL_LINEAR} alone, or choose from {', '.join(names)}.",
            )


def add_adapters(model: PreTrainedModel, task: str, lora: Lora) -> nn.Module:
    """By default, adapts the layers that peft chooses for the architecture, or the usual ones."""
    import peft

    defaults = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    targets: Any = ALL_LINEAR if lora.targets == (ALL_LINEAR,) else list(lora.targets)
    targets = targets or defaults.get(model.config.model_type) or _usual_targets(model)
    config = peft.LoraConfig(task_type=PEFT_TASKS.get(task), r=lora.rank, target_modules=targets)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it itself
        adapted: nn.Module = peft.get_peft_model(model, config)
    return adapted


def _usual_targets(model: nn.Module) -> list[str]:
    """Each block's query and value projections, or else its first projection.

    peft's `all-linear` would also take routers and fused experts, whose adapters it never calls.
    """
    blocks = modules_of(block_classes(model), model)
    targets = []
    for prefix, block in model.named_modules():
        if block in blocks:
            parts = block.named_modules(prefix=prefix)
            paths = [path for path, part in parts if _is_projection(part)]
            usual = [path for path in paths if path.rpartition(".")[2].startswith(("q", "v"))]
            targets += usual or paths[:1]
    if not targets:
        raise BadInput(f"{type(model).__name__} has no layers for LoRA.", "leave LoRA out.")
    return targets


def _is_projection(module: nn.Module) -> bool:
    kinds = (nn.Linear, PackedLinear, nn.Conv2d, Conv1D)
    return type(module) in kinds and getattr(module, "groups", 1) == 1


def adapter_units(model: nn.Module) -> set[nn.Module]:
    """The units of peft's wrap policy, which keeps trainable leaves apart from frozen weights."""
    from peft.utils.other import fsdp_auto_wrap_policy

    # Made for an empty model, the policy names no layer classes: those are chosen elsewhere.
    return modules_selected(model, fsdp_auto_wrap_policy(nn.Module()))
