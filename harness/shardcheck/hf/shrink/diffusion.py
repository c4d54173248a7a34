"""The rules for a model of diffusers, whose config is the arguments of its constructor.

Most of its sizes describe an input, or the output of another model in the pipeline. So a size
changes only if it is known to be internal, or if it follows from a text encoder that was shrunk.
"""

import itertools
import re
from collections.abc import Mapping

from shardcheck.shrink import layers, sizes
from shardcheck.shrink.rules import ConfigDict, Rules, apply, at_most, first, unchanged

HEADS = 2
"""Heads keep their size, which the rotary embedding divides among the axes of an image."""
GROUPS = 8

_CONDITIONING = (
    r"(cross|joint)_attention_dim(_t5)?|pooled_projection_dim|encoder_hid_dim|caption_channels"
    r"|cap_feat_dim|context_in_dim|(in_)?text_(embed_|hidden_)?dim\d?"
)
_MOST_JOINED = 4
"""The most outputs of text encoders that a pipeline concatenates."""


def tiny_settings(full: ConfigDict, encoder_widths: Mapping[int, int]) -> ConfigDict:
    """`encoder_widths` has the tiny width of each text encoder that was shrunk, by its real one."""
    fed = apply({_CONDITIONING: lambda width: _joined(width, encoder_widths)}, full)
    tiny = apply({r"(.*_)?num_(.*_)?(?<!res_)blocks": at_most(layers.DEPTH)}, fed)
    tiny = layers.keep_each_kind(tiny)
    in_stages = any(re.fullmatch(r".*block_out_channels|base_dim|ch", name) for name in full)
    tiny = apply(_convolutional(full) if in_stages else _transformer(full), tiny)
    # Such a transformer projects the captions to its own width before it attends to them.
    if first(full, "caption_channels") and 0 < first(full, "cross_attention_dim") == _width(full):
        tiny["cross_attention_dim"] = _width(tiny)
    return tiny | _text_and_time(full, encoder_widths)


def _convolutional(full: ConfigDict) -> Rules:
    """Every stage stays, since their number sets the size of the latents."""
    widths = [value for name, value in full.items() if name.endswith("block_out_channels")]
    narrowest = min(itertools.chain.from_iterable(filter(None, widths)), default=0)

    def narrowed(width: int) -> int:
        return min(width, sizes.WIDTH if width == narrowest else 2 * sizes.WIDTH)

    return {
        r".*block_out_channels": narrowed,
        r"(.*_)?base_dim|ch": at_most(sizes.WIDTH),
        r".*layers_per_(mid_)?block|num_res_blocks": at_most(1),
        # In a UNet, `attention_head_dim` may be the size of a head or the number of heads.
        r".*(norm_num_groups|attention_head_dim|num_attention_heads)": (
            lambda count: count if sizes.WIDTH % count == 0 and count < GROUPS else GROUPS
        ),
    }


def _transformer(full: ConfigDict) -> Rules:
    heads, width = first(full, *sizes.HEAD_NAMES), _width(full)
    if heads <= HEADS or not width:
        return {}
    tiny = width // heads * HEADS
    return {
        rf"{_CONDITIONING}|(.*_)?(in|out)_.*|.*(head_dim|channels)": unchanged,
        r"(.*_)?(key_value|kv)_heads": lambda shared: HEADS if shared == heads else 1,
        r"(.*_)?n?heads": at_most(HEADS),
        r"(.*_)?(ffn?_dim|(ffn|approximator)_hidden_(dim|size)|intermediate_size)": at_most(
            2 * tiny
        ),
        r"(hidden|model|inner|embed|caption_projection)_(size|dim)|dim": (
            lambda size: tiny if size == width else size
        ),
    }


def _width(settings: ConfigDict) -> int:
    of_heads = first(settings, *sizes.HEAD_NAMES) * first(settings, "attention_head_dim")
    return of_heads or sizes.model_width(settings)


def _joined(width: int, encoder_widths: Mapping[int, int]) -> int:
    """What becomes of an input that is the outputs of the text encoders side by side."""
    for count in range(1, _MOST_JOINED + 1):
        for parts in itertools.combinations_with_replacement(sorted(encoder_widths), count):
            if sum(parts) == width:
                return sum(encoder_widths[part] for part in parts)
    return width


def _text_and_time(full: ConfigDict, encoder_widths: Mapping[int, int]) -> ConfigDict:
    """SDXL joins the pooled text to the embeddings of five or six numbers, such as the crop."""
    name = "projection_class_embeddings_input_dim"
    for numbers in (6, 5):
        rest = numbers * first(full, "addition_time_embed_dim")
        if (pooled := first(full, name) - rest) in encoder_widths:
            return {name: encoder_widths[pooled] + rest}
    return {}
