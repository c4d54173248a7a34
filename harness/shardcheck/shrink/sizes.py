"""Narrows the layers: widths, heads and experts, and the settings that must agree with them."""

from collections.abc import Collection
from functools import partial

from shardcheck.shrink.rules import ConfigDict, Rules, apply, at_most, first, unchanged

WIDTH = 32
HEADS = 4
HEAD_SIZE = WIDTH // HEADS
EXPERTS = 4
ALIGNMENT = 16
"""Widths stay multiples of this, so that heads and groups divide them."""

WIDTH_NAMES = (
    "hidden_size",
    "d_model",
    "n_embd",
    "emb_dim",
    "dim",
    "embed_dim",
    "hidden_dim",
    "model_dim",
    "embedding_dim",
    "n_embed",
    "width",
)
HEAD_NAMES = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads"),
    *("attention_heads", "heads", "nhead", "nheads"),
)


def model_width(settings: ConfigDict) -> int:
    return first(settings, *WIDTH_NAMES)


def narrow(full: ConfigDict, widths: Collection[int]) -> ConfigDict:
    """`widths` are the widths of all the model's towers, which projections refer to."""
    tiny = apply(_rules(full, widths), full)
    if overrides := full.get("per_layer_config"):  # A layer may have its own head count.
        tiny["per_layer_config"] = {
            index: apply(_rules(full | layer, widths), layer) for index, layer in overrides.items()
        }
    return tiny | _state_space_heads(tiny) | _rotary(tiny)


def _rules(full: ConfigDict, widths: Collection[int]) -> Rules:
    heads = first(full, *HEAD_NAMES)
    in_stages = any(isinstance(full.get(name), list | tuple) for name in ("depths", "depth"))
    narrowed = partial(_narrow_width, widths=widths)
    return {
        r".*(vocab|kernel|patch|image|position|mel_bins).*|num_channels": unchanged,
        # Heads. Grouped queries stay grouped, and a single shared head stays single.
        r"(.*_)?(key_value_heads|n?kv_?(n_)?heads?|(n|num)_query_groups|(n|num)_?heads?_kv)": (
            lambda shared: HEADS if heads > 1 and shared == heads else min(shared, HEADS // 2)
        ),
        r"linear_num_key_heads": at_most(HEADS // 2),
        r"(.*_)?(n?heads|n_?head|heads_per_layer)": lambda n: 1 if in_stages or n == 1 else HEADS,
        r"(.*_)?qk_head_dim": at_most(2 * HEAD_SIZE),
        r"(.*_)?(head_?dim|d_head|dim_head|d_kv|kv_channels|key_dim)": at_most(HEAD_SIZE),
        r"attention_head_size": at_most(HEAD_SIZE),
        r"rotary_dim": at_most(HEAD_SIZE // 2),
        # Experts. A token still visits several, but not all.
        r".*(experts?_per_tok(en)?|moe_k|moe_top_?k|(shared|activated)_experts)": at_most(
            EXPERTS // 2
        ),
        r".*(experts|expert_num)|n_expert": at_most(EXPERTS),
        r"topk_group|n_topk_groups|(n|num)_limited_groups": at_most(1),
        r"(.*_)?(n_?groups?|(n|num)_expert_groups?|o_groups|groups_width|num_filters)": at_most(2),
        # Widths.
        r".*(_rank|_lowrank|state_size|d_state|multiple_of|divisible_by)": at_most(ALIGNMENT),
        r".*(intermediate_size|ffn_dim|ffn_hidden_size|inner|mlp_dim).*": at_most(2 * WIDTH),
        r"d_?ff|dim_ff|dim_feedforward|feed_forward_size": at_most(2 * WIDTH),
        r"(.*_)?(hidden_sizes?|dims?|width|channels|d_ssm|d_model|n_embe?d|d_latents)": narrowed,
        r".*(embed(ding)?|input|output|bottleneck|proj(ection)?|head)_size": narrowed,
        r"hidden_size_.*": narrowed,
    }


def _narrow_width(width: int, widths: Collection[int]) -> int:
    """A small multiple of a tower's width stays that multiple, so that shapes still agree."""
    multiples = [width // base for base in widths if width % base == 0 and width <= 4 * base]
    if multiples:
        return WIDTH * min(multiples)
    if width <= ALIGNMENT:
        return width
    return ALIGNMENT if width <= 128 else WIDTH


def _state_space_heads(tiny: ConfigDict) -> ConfigDict:
    """The heads of a Mamba mixer must fill its expanded width exactly."""
    expansion = first(tiny, "mamba_expand", "expand")
    heads = first(tiny, "mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
    sizes = ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "head_dim")
    name = next((name for name in sizes if first(tiny, name)), None)
    if not (expansion and heads and name):
        return {}
    return {name: (first(tiny, "mamba_d_ssm") or expansion * model_width(tiny)) // heads}


def _rotary(settings: ConfigDict) -> ConfigDict:
    """The rotated part of a head must stay even, and per-frequency lists must fit it."""
    fitted = {
        name: value | _rotary(value) for name, value in settings.items() if isinstance(value, dict)
    }
    is_partial = 0 < (settings.get("partial_rotary_factor") or 1) < 1
    frequencies = HEAD_SIZE // (4 if is_partial else 2)
    changes: ConfigDict = {"partial_rotary_factor": 0.5} if is_partial else {}
    for name in ("short_factor", "long_factor"):
        if name in settings:
            changes[name] = settings[name][:frequencies]
    if sections := settings.get("mrope_section"):
        parts = len(sections)
        changes["mrope_section"] = [len(range(n, frequencies, parts)) for n in range(parts)]
    return fitted | changes
