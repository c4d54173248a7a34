"""The scenarios of `--model` on real FSDP."""

import json
from dataclasses import replace

import pytest
import torch

from shardcheck import verify
from shardcheck.hf import model_scenario

slow = pytest.mark.slow

OWN_CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class Config(PretrainedConfig):
    model_type = "own"

    def __init__(self, hidden_size=8, num_hidden_layers=1, vocab_size=8, **others):
        self.hidden_size, self.vocab_size = hidden_size, vocab_size
        self.num_hidden_layers = num_hidden_layers
        super().__init__(**others)


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = torch.nn.Linear(width, width)

    def forward(self, states):
        return states + self.mix(states).tanh()


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        blocks = (Block(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.blocks = torch.nn.Sequential(*blocks)
        self.head = torch.nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, labels):
        logits = self.head(self.blocks(self.embed(input_ids)))
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return CausalLMOutput(loss=loss)
"""


@slow
@pytest.mark.parametrize(
    ("model", "options", "units"),
    [
        ("mixtral", {"precision": "bf16"}, 3),
        ("roberta", {"fsdp": 1, "min_params": 5_000_000}, 3),
        pytest.param("llama", {"lora": True}, 11, marks=slow),
        pytest.param("llama", {"lora": True, "fsdp": 1, "precision": "bf16"}, 11, marks=slow),
        pytest.param("llama", {"min_params": 10**8}, 5, marks=slow),
        pytest.param("t5", {"fsdp": 1, "precision": "fp16"}, 5, marks=slow),
        pytest.param("gemma3", {"precision": "bf16"}, 5, marks=slow),
        pytest.param("resnet", {}, 5, marks=slow),
        pytest.param("resnet", {"precision": "bf16"}, 34, marks=slow),
        pytest.param("qwen2_vl", {}, 5, marks=slow),
    ],
)
def test_a_stock_model_passes(model, options, units):
    report = verify(model_scenario(model, **options), steps=3)
    assert report.ok, str(report)
    assert report.to_dict()["fsdp"] == {"version": options.get("fsdp", 2), "units": units}


def test_an_adjusted_scenario_shows_its_fault():
    def optimizer_first(model):
        optimizer = torch.optim.AdamW(model.parameters())
        return scenario.wrap(model), optimizer

    scenario = model_scenario("llama")
    report = verify(replace(scenario, wrap=None, setup=optimizer_first), steps=2)
    assert "stale-optimizer" in {finding.cause for finding in report.findings}


@slow
def test_remote_code_runs_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    for module in ("transformers.dynamic_module_utils", "transformers.utils"):
        monkeypatch.setattr(f"{module}.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    sizes = {"hidden_size": 4096, "num_hidden_layers": 40, "vocab_size": 50_000}
    (tmp_path / "own.py").write_text(OWN_CODE)
    saved = {"model_type": "own", "auto_map": classes} | sizes
    (tmp_path / "config.json").write_text(json.dumps(saved))
    report = verify(model_scenario(str(tmp_path), trust_remote_code=True), steps=2)
    assert report.ok, str(report)
    assert report.to_dict()["fsdp"]["units"] == 3
