"""The forum models under the usual wrap policies, each held against a committed baseline.

After a change that is meant: pytest suites/policies -m "" --shardcheck-update
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from fixtures.forum import llama_classifier, vision
from fixtures.forum.qwen_at_full_size import SHAPE
from fixtures.sharding import Kit
from shardcheck import Scenario
from shardcheck.hf import model_scenario
from shardcheck.hf.policy import Policy
from shardcheck.parallel.wrapping import paths_by_size


@dataclass(frozen=True)
class Model:
    scenario: Callable[[], Scenario]
    layer: str
    classes: tuple[str, ...]
    threshold: int
    seq_len: int | None = None


def vision_model(scenario):
    return Model(lambda: scenario, "Residual", ("PatchEmbedding", "Attention"), 1000)


MODELS = {
    "llama": Model(
        lambda: llama_classifier.variant_b,
        "LlamaDecoderLayer",
        ("LlamaAttention", "LlamaMLP"),
        threshold=2000,
    ),
    "roberta": Model(
        partial(model_scenario, "roberta", task="masked-lm"),
        "RobertaLayer",
        ("RobertaAttention",),
        threshold=2_000_000,
    ),
    "codegen": Model(
        partial(model_scenario, "codegen"), "CodeGenBlock", ("CodeGenMLP",), threshold=100_000_000
    ),
    "deepvit": vision_model(vision.deepvit),
    "crossvit": vision_model(vision.crossvit),
    "cait": vision_model(vision.cait),
    "qwen": Model(
        partial(model_scenario, str(SHAPE)),
        "Qwen2DecoderLayer",
        ("Qwen2Attention", "Qwen2MLP"),
        threshold=100_000_000,
        seq_len=4096,
    ),
}
POLICIES = ("by-class", "by-size", "root-only", "per-layer", "no-reshard", "hsdp")
QUICK = {
    "llama-fsdp2-root-only",
    "roberta-fsdp1-per-layer",
    "deepvit-fsdp2-by-class",
}


def cases():
    """Llama takes every policy in both versions of FSDP; the others take the versions in turn."""
    for row, model in enumerate(MODELS):
        for column, policy in enumerate(POLICIES):
            for version in (1, 2) if model == "llama" else (1 + (row + column) % 2,):
                name = f"{model}-fsdp{version}-{policy}"
                marks = () if name in QUICK else pytest.mark.slow
                yield pytest.param(MODELS[model], version, policy, id=name, marks=marks)


def units_wanted(model, scenario, policy):
    if policy == "root-only":
        return {"paths": {}}
    if policy == "by-size":
        full = scenario.origin.full_size(None, None) if scenario.origin else scenario
        with torch.device("meta"):
            return {"paths": paths_by_size(full.model(), model.threshold)}
    return {"classes": model.classes if policy == "by-class" else (model.layer,)}


@pytest.mark.parametrize(("model", "version", "policy"), list(cases()))
def test_policy(shardcheck_baseline, model, version, policy):
    scenario = model.scenario()
    chooser = Policy(version, "fp32", **units_wanted(model, scenario, policy))

    def wrap(module):
        chosen = chooser.units_of(module)
        innermost_first = [each for each in reversed(list(module.modules())) if each in chosen]
        options = {"reshard": policy != "no-reshard", "hybrid": policy == "hsdp"}
        return Kit(version=version).shard(module, innermost_first, **options)

    ranks = 4 if policy == "hsdp" else 2
    report = shardcheck_baseline(
        replace(scenario, wrap=wrap, world_size=ranks, steps=2), seq_len=model.seq_len
    )
    assert report.causes == (["single-unit"] if policy == "root-only" else [])
