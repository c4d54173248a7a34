"""Which modules `--model` makes units of."""

import pytest
import torch

from shardcheck import BadInput
from shardcheck.hf import model_scenario
from shardcheck.parallel import wrapping


def at_full_size(scenario):
    with torch.device("meta"):
        return scenario.origin.full_size(None, None).model()


def unit_paths(scenario):
    model = scenario.model()
    return set(wrapping.paths_where(model, scenario.wrap.units_of(model).__contains__))


@pytest.mark.parametrize(
    ("model", "block"),
    [
        ("llama", "LlamaDecoderLayer"),
        ("roberta", "RobertaLayer"),
        ("t5", "T5Block"),
        ("gpt2", "GPT2Block"),
        ("codegen", "CodeGenBlock"),
    ],
)
def test_the_block_class_is_found(model, block):
    assert wrapping.block_classes(model_scenario(model).model()) == (block,)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("LlamaLayer", "did you mean LlamaDecoderLayer"),
        ("llamamlp", "did you mean LlamaMLP.*case-sensitive"),
        ("Nothing", "the usual choice is LlamaDecoderLayer"),
        ("ModuleList", "never called"),
    ],
)
def test_a_wrong_class_is_refused(name, message):
    with pytest.raises(BadInput, match=message):
        model_scenario("llama", wrap=[name])


def test_classes_may_be_listed_with_spaces():
    paths = unit_paths(model_scenario("llama", wrap=[" LlamaMLP , Embedding"]))
    assert paths == {"model.embed_tokens", "model.layers.0.mlp", "model.layers.1.mlp"}


def test_the_roots_own_class_gives_just_the_root():
    assert unit_paths(model_scenario("llama", wrap=["LlamaForCausalLM"])) == set()


@pytest.mark.parametrize(("threshold", "full", "tiny"), [(10**6, 227, 17), (10**8, 36, 6)])
def test_a_size_threshold_applies_at_full_size(threshold, full, tiny):
    scenario = model_scenario("llama", min_params=threshold)
    assert len(scenario.wrap.units_of(at_full_size(scenario))) + 1 == full
    assert len(unit_paths(scenario)) + 1 == tiny


def test_a_size_threshold_keeps_a_tie_in_one_unit_and_says_so():
    scenario = model_scenario("gpt2", min_params=10**7)
    assert not {"transformer.wte", "lm_head"} & unit_paths(scenario)
    assert any("tied" in note and "lm_head" in note for note in scenario.origin.notes)


def test_a_class_that_the_user_names_is_wrapped_even_across_a_tie():
    assert "transformer.wte" in unit_paths(model_scenario("gpt2", wrap=["Embedding"]))


def test_classes_and_sizes_do_not_mix():
    with pytest.raises(BadInput, match="both by class and by size"):
        model_scenario("llama", wrap=["LlamaMLP"], min_params=1)


@pytest.mark.parametrize(
    ("model", "matrices"), [("llama", 8), ("mixtral", 8), ("qwen3_moe", 8), ("mamba", 4)]
)
def test_each_lora_adapter_is_a_unit(model, matrices):
    pytest.importorskip("peft")
    scenario = model_scenario(model, lora=True)
    trained = {name for name, p in scenario.model().named_parameters() if p.requires_grad}
    assert len(trained) == matrices
    assert {name.removesuffix(".weight") for name in trained} < unit_paths(scenario)
