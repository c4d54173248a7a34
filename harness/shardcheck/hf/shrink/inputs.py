"""Cuts what a model takes in: its vocabulary, positions, images and labels."""

import re
from collections.abc import Iterable, Iterator

from shardcheck.shrink.rules import ConfigDict, Rules, apply, at_most, first

VOCABULARY = 128
POSITIONS = 128
WINDOW = 8
"""Shorter than a batch's sequences, so that local attention differs from global."""
STAGED_IMAGE = 64
"""The image size for models in stages: they downsample 32 times, and batch norm needs 2 pixels."""
PATCHES_PER_SIDE = 4
LABELS = 4

SPECIAL_TOKEN = r".*token_(ids?|index)|(bos|eos|pad|unk|mask)_index"


def special_tokens(settings: ConfigDict) -> Iterator[int]:
    for name, value in settings.items():
        if re.fullmatch(SPECIAL_TOKEN, name):
            tokens = value if isinstance(value, list | tuple) else [value]
            yield from (token for token in tokens if isinstance(token, int))


def token_map(family: Iterable[ConfigDict]) -> dict[int, int]:
    """New ids, at the end of the tiny vocabulary, for the special tokens whose ids are large."""
    tokens: set[int] = set()
    for settings in family:
        tokens.update(special_tokens(settings))
    moved = sorted((token for token in tokens if token >= VOCABULARY // 2), reverse=True)
    return {token: max(VOCABULARY - 1 - n, VOCABULARY // 2) for n, token in enumerate(moved)}


def cut(settings: ConfigDict, tokens: dict[int, int]) -> ConfigDict:
    """`tokens` is the `token_map` of the whole model, so that its towers agree."""
    patch = first(settings, "patch_size")
    window = 2 * patch * first(settings, "spatial_merge_size")  # in pixels, where patches merge
    in_stages = not first(settings, "hidden_size") or "depths" in settings
    side = PATCHES_PER_SIDE * patch if patch and not in_stages else STAGED_IMAGE
    rules: Rules = {
        SPECIAL_TOKEN: lambda token: tokens.get(token, token),
        r"vocab_size": lambda _: VOCABULARY,
        r".*(vocab_size(_base|_per_layer_input)?|_vocab|hash_buckets)": at_most(VOCABULARY),
        r"max_position_embeddings|n_positions|n_ctx|max_seq_len": lambda _: POSITIONS,
        r"original_max_position_embeddings": at_most(POSITIONS // 2),
        r"(.*_)?max_(\w+coder_)?position_embeddings": at_most(POSITIONS),
        r"sliding_window(_size)?|attention_window(_size)?": at_most(WINDOW),
        r"(mamba_|attention_)?chunk_size": at_most(WINDOW),
        r"image_size|crop_size": at_most(side),
        r"window_size": at_most(2 if "depths" in settings else window or WINDOW),
        r"pooling_kernel_size": at_most(2),
        r"position_embedding_size": at_most(POSITIONS),
        r"mm_tokens_per_image": at_most(PATCHES_PER_SIDE),
    }
    return apply(rules, settings) | _labels(settings)


def _labels(settings: ConfigDict) -> ConfigDict:
    labels = list((settings.get("id2label") or {}).values())
    if len(labels) <= LABELS:
        return {}
    return {
        "id2label": dict(enumerate(labels[:LABELS])),
        "label2id": {label: index for index, label in enumerate(labels[:LABELS])},
    }
