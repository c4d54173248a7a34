import json

import pytest

from fixtures.configs import CONFIGS

pytestmark = pytest.mark.slow


def test_an_accelerate_config_shards_an_sft_trainer(passing_script, project):
    pytest.importorskip("trl")
    rows = [json.dumps({"input_ids": list(range(3 + row % 7, 9 + row % 7))}) for row in range(64)]
    (project / "data.jsonl").write_text("\n".join(rows))

    report = passing_script(
        """
        import torch
        from datasets import Dataset
        from tokenizers import Tokenizer, models
        from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
        from trl import SFTConfig, SFTTrainer

        torch.manual_seed(0)
        words = Tokenizer(models.WordLevel({str(number): number for number in range(16)}, "0"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2")
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=2, **sizes))
        data = Dataset.from_json("data.jsonl")
        arguments = SFTConfig("out", per_device_train_batch_size=2, learning_rate=1e-2)
        SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
        """,
        config=CONFIGS / "fsdp2.yaml",
        world_size=2,
    )

    assert report.units > 1
