import json
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torchtune"), reason="needs torchtune"),
]

SIZES = {
    "vocab_size": 151_936,  # The tokenizer's special tokens have fixed ids.
    "num_layers": 2,
    "num_heads": 4,
    "num_kv_heads": 2,
    "embed_dim": 32,
    "intermediate_dim": 64,
    "max_seq_len": 64,
}
FILES = (
    "output_dir=out tokenizer.path=model/vocab.json tokenizer.merges_file=model/merges.txt "
    "checkpointer.checkpoint_dir=model dataset.source=json dataset.data_files=data/train.jsonl"
)


@pytest.fixture(autouse=True)
def checkpoint(project):
    from safetensors.torch import save_file
    from torchtune.models.qwen2 import qwen2, qwen2_tune_to_hf

    weights = qwen2_tune_to_hf(qwen2(**SIZES).state_dict(), num_heads=4, num_kv_heads=2, dim=32)
    save_file(weights, "model/model.safetensors")
    config = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 32}
    Path("model/config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))


@pytest.mark.parametrize(
    ("recipe", "builder", "fault"),
    [("full", "qwen2", False), ("full", "qwen2", True), ("lora", "lora_qwen2", False)],
)
def test_a_recipe(run, data, recipe, builder, fault):
    data("instruction", "output", input="")
    sizes = " ".join(f"model.{name}={size}" for name, size in SIZES.items())
    # In the recipes' own pure bf16, most updates are rounded away, and the check fails for that.
    arguments = (
        f"run --nproc_per_node 2 {recipe}_finetune_distributed --config qwen2_5/0.5B_{recipe} "
        f"{FILES} model._component_=torchtune.models.qwen2.{builder} {sizes} dtype=fp32 "
        "batch_size=1 gradient_accumulation_steps=1 tokenizer.max_seq_len=64 "
        "dataset.train_on_input=True"
    )
    run("", "torchtune._cli.tune", arguments, fault=fault)
