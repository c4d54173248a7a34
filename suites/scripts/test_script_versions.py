"""`run --config` under transformers 4, where Trainer's settings travel in the environment."""

from pathlib import Path

import pytest

from fixtures.configs import CONFIGS
from fixtures.versions import needs
from shardcheck import verify_script

pytestmark = needs("transformers<5")

SCRIPT = """\
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

fsdp, *faults = sys.argv[1:]


class Faulty(Trainer):
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        if faults:  # Each rank clips by the norm of its own shards.
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return loss


arguments = TrainingArguments("out", fsdp=fsdp, report_to="none")
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=2, **sizes))
data = [{"input_ids": row, "labels": row} for row in torch.arange(512).view(64, 8)]
Faulty(model, arguments, train_dataset=data).train()
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    Path("fsdp.json").write_text('{"fsdp_transformer_layer_cls_to_wrap": ["LlamaMLP"]}')
    return lambda config, *args: verify_script("train.py", args, config=config, steps=2)


@pytest.mark.parametrize(
    ("config", "fsdp", "units", "read_as"),
    [
        ("fsdp.json", "shard_grad_op auto_wrap", 3, "SHARD_GRAD_OP, TRANSFORMER_BASED_WRAP"),
        ("fsdp.json", "full_shard", 1, "FULL_SHARD, NO_WRAP"),
        ("fsdp.json", "", 3, "FULL_SHARD, TRANSFORMER_BASED_WRAP of LlamaMLP"),
        (CONFIGS / "fsdp1.yaml", "", 3, "FULL_SHARD, TRANSFORMER_BASED_WRAP"),
    ],
)
def test_what_runs_is_what_the_note_says(check, config, fsdp, units, read_as):
    report = check(config, fsdp)

    assert (report.verdict, report.fsdp_version, report.units) == ("pass", 1, units), str(report)
    assert any(f"reads this config as FSDP1, {read_as}" in note for note in report.notes)


def test_a_fault_is_caught(check):
    report = check("fsdp.json", "full_shard auto_wrap", "clip")

    assert report.verdict == "fail", str(report)
    assert any("clip" in cause for cause in report.causes), str(report)
