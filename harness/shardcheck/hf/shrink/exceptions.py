"""Architectures whose settings depend on each other in ways that no general rule knows.

Both tables are by model type. `OF_SIZES` has functions from the settings, as the rules left them,
to the settings that must change. `OF_INPUTS` has changes that apply only if the inputs are cut.
"""

from collections.abc import Callable

from shardcheck.hf.shrink.inputs import PATCHES_PER_SIDE
from shardcheck.shrink.rules import ConfigDict
from shardcheck.shrink.sizes import ALIGNMENT, HEAD_SIZE, WIDTH


def _two_hybrid_layers(tiny: ConfigDict) -> ConfigDict:
    """Zamba ties its hybrid layers to each other, so a single one would lose the tie."""
    kinds = [*tiny["layers_block_type"], "hybrid"]
    hybrids = [index for index, kind in enumerate(kinds) if kind == "hybrid"]
    listed = {"hybrid_layer_ids": hybrids} if "hybrid_layer_ids" in tiny else {}
    return listed | {"layers_block_type": kinds, "num_hidden_layers": len(kinds)}


def _three_sections(tiny: ConfigDict) -> ConfigDict:
    """Dory saves a layer as two, and splits its layers into input, recurrent and output."""
    blocks = ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"]
    return {
        "layer_types": blocks,
        "num_hidden_layers": len(blocks),
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    }


def _unscaled(tiny: ConfigDict) -> ConfigDict:
    """EfficientNet scales its widths, of which the first and the last are fixed in its code."""
    return {
        "width_coefficient": 1.0,
        "depth_coefficient": 1.0,
        "in_channels": [32, *tiny["in_channels"][1:]],
        "hidden_dim": 1280,
    }


def _whole_heads(tiny: ConfigDict) -> ConfigDict:
    """Dots3 counts both parts of a query in `head_dim`."""
    layers = {n: own | {"head_dim": 2 * HEAD_SIZE} for n, own in tiny["per_layer_config"].items()}
    return {"head_dim": 2 * HEAD_SIZE, "per_layer_config": layers}


def _looped_middle(tiny: ConfigDict) -> ConfigDict:
    """Inkling2 runs its middle block of layers several times."""
    block = 2
    counted = [name for name, value in tiny.items() if name.endswith("layer_types") and value]
    return {
        **{name: [tiny[name][0], tiny[name][-1]] * 3 for name in counted},
        "num_hidden_layers": 3 * block,
        "n_layers_per_attn_res_block": block,
        "loop_layer_index_start": block,
        "loop_layer_index_end": 2 * block,
    }


_SPARSE_AT_16_TOKENS = {"block_size": 2, "num_random_blocks": 1}
_ONE_TILE = {"image_grid_pinpoints": [[14 * PATCHES_PER_SIDE] * 2]}

OF_SIZES: dict[str, Callable[[ConfigDict], ConfigDict]] = {
    "bit": lambda tiny: {"num_groups": 2},
    "cvt": lambda tiny: {"depth": [1, 2, 3]},  # indexes a stage's layers by the stage's number
    "dory": _three_sections,
    "efficientnet": _unscaled,
    "dots3_note_text": _whole_heads,
    "inkling2_loop_text": _looped_middle,
    "kolibri1_1": lambda tiny: {
        "kv_source_layers": list(range(tiny["num_hidden_layers"])),
        "head_dim": ALIGNMENT,
        "index_num_heads": 1,
    },
    "layoutlmv3": lambda tiny: {"coordinate_size": WIDTH // 8, "shape_size": WIDTH // 4},
    "lilt": lambda tiny: {"hidden_size": 48},  # six coordinates share it
    "llama4_vision_model": lambda tiny: {"intermediate_size": 4 * WIDTH},  # four patches merge
    "mobilenet_v1": lambda tiny: {"depth_multiplier": 0.125},
    "mobilenet_v2": lambda tiny: {"depth_multiplier": 0.125, "finegrained_output": False},
    "mobilevitv2": lambda tiny: {"width_multiplier": 0.25, "base_attn_unit_dims": [WIDTH] * 3},
    "recurrent_gemma": lambda tiny: {"num_hidden_layers": len(tiny["block_types"])},
    "reformer": lambda tiny: {"axial_pos_embds_dim": [WIDTH // 2, WIDTH // 2]},
    "zamba": _two_hybrid_layers,
    "zamba2": _two_hybrid_layers,
}

OF_INPUTS: dict[str, ConfigDict] = {
    "big_bird": _SPARSE_AT_16_TOKENS,
    "bigbird_pegasus": _SPARSE_AT_16_TOKENS,
    "llava_next": _ONE_TILE,
    "llava_next_video": _ONE_TILE,
    "llava_onevision": _ONE_TILE,
    "reformer": {
        "axial_pos_shape": [4, 4],
        "max_position_embeddings": 16,
        "local_attn_chunk_length": 8,
        "lsh_attn_chunk_length": 8,
    },
}
