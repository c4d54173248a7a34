"""Splits a full-size model by its own `tp_plan`, with torch's tensor parallelism.

transformers applies the plan only as it loads a checkpoint, and not on accelerate's mesh.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from shardcheck.data.names import pattern_of

_BY_COLUMNS = re.compile(r"(packed_)?colwise")
_BY_ROWS = re.compile(r"(packed_)?rowwise")
_GATHERS_OUTPUT = re.compile(r"colwise_(rep|gather_output)|embedding_colwise")
_SPLITS_INPUT = re.compile(r"rowwise_(rep|split_input)|embedding_rowwise")


def split_by_plan(model: nn.Module, mesh: Any) -> None:
    for layer, style in list(_styles(model)):
        parallelize_module(layer, mesh, style)


def why_no_split(model: nn.Module, ranks: int) -> str | None:
    """Why the model cannot be split over this many ranks, if it cannot."""
    if next(_styles(model), None) is None:
        return "the model's tp_plan, if it has one, splits none of its layers"
    config: Any = _base_of(model).config.get_text_config()
    for name in ("num_attention_heads", "num_key_value_heads"):
        if isinstance(heads := getattr(config, name, None), int) and heads % ranks:
            return f"the model's {name}, {heads}, is no multiple of {ranks}"
    return None


def _base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _styles(model: nn.Module) -> Iterator[tuple[nn.Module, ParallelStyle]]:
    base = _base_of(model)
    plan = getattr(base, "_tp_plan", None) or {}
    head = base.get_output_embeddings() if plan else None
    # Splitting one of two tied layers would untie them.
    is_tied = head is not None and head.weight is base.get_input_embeddings().weight
    tied = (head, base.get_input_embeddings()) if is_tied else ()
    for path, module in base.named_modules():
        name = plan.get(pattern_of(path), "")
        layer = getattr(module, "base_layer", module)
        if type(layer) not in (nn.Linear, nn.Embedding) or module in tied:
            continue
        if style := _style_named(name):
            yield layer, style
            # Of a LoRA adapter, the matrix on the split side is split too.
            side = "lora_B" if isinstance(style, ColwiseParallel) else "lora_A"
            for matrix in getattr(module, side, {}).values():
                yield matrix, style


def _style_named(name: str) -> ParallelStyle | None:
    """None for a style that splits no weight."""
    if _BY_COLUMNS.fullmatch(name):
        return ColwiseParallel()
    if _BY_ROWS.fullmatch(name):
        return RowwiseParallel()
    if _GATHERS_OUTPUT.fullmatch(name):
        return ColwiseParallel(output_layouts=Replicate())
    return RowwiseParallel(input_layouts=Replicate()) if _SPLITS_INPUT.fullmatch(name) else None
