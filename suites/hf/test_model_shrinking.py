"""A tiny model keeps what matters to sharding, and learns from its batches."""

import json

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig, AutoModelForSequenceClassification

from fixtures.versions import needs
from shardcheck import BadInput
from shardcheck.hf import model_scenario
from shardcheck.hf.shrink.config import shrink_config


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, which wait for each other on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def class_names(model):
    return {type(module).__name__ for module in model.modules()}


@pytest.mark.parametrize(("shared", "expected"), [(32, 4), (8, 2), (1, 1)])
def test_grouped_query_heads_stay_grouped(shared, expected):
    tiny = shrink_config(AutoConfig.for_model("llama", num_key_value_heads=shared))
    assert (tiny.num_attention_heads, tiny.num_key_value_heads) == (4, expected)


@pytest.mark.parametrize("tied", [True, False])
def test_ties_survive(tied):
    model = model_scenario("llama", tie_word_embeddings=tied).model()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("model", ["deepseek_v3", "jamba", "qwen3_next", "t5"])
def test_each_kind_of_module_survives(model):
    scenario = model_scenario(model)
    with torch.device("meta"):
        full = scenario.origin.full_size(None, None).model()
    tiny = scenario.model()
    assert class_names(tiny) == class_names(full)
    assert sum(parameter.numel() for parameter in tiny.parameters()) < 300_000


@needs("transformers>=4.57")
def test_a_rare_kind_of_layer_is_kept():
    kinds = ["sliding_attention"] * 25 + ["full_attention"]
    tiny = shrink_config(AutoConfig.for_model("gemma3_text", layer_types=kinds))
    assert tiny.layer_types == ["sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("gemma3", {}),
        pytest.param("gemma4", {"vision_config": {}}, marks=needs("transformers>=5.17")),
        ("git", {}),
        pytest.param("modernvbert", {}, marks=needs("transformers>=5.17")),
        ("qwen2_5_vl", {}),
        ("llava_next", {}),
    ],
)
def test_images_reach_the_vision_tower(model, overrides):
    scenario = model_scenario(model, **overrides)
    tiny = scenario.model()
    scenario.loss(tiny, scenario.batch(seeded())).backward()
    first = next(p for name, p in tiny.named_parameters() if "patch_emb" in name)
    assert first.grad.any()


@pytest.mark.parametrize(
    ("model", "task", "overrides"),
    [
        ("llama", "causal-lm", {}),
        ("roberta", "masked-lm", {}),
        ("t5", "seq2seq", {}),
        ("llama", "sequence-classification", {}),
        ("llama", "sequence-classification", {"num_labels": 1}),
        ("bart", "sequence-classification", {"problem_type": "multi_label_classification"}),
        ("vit", "image-classification", {}),
    ],
)
def test_eight_steps_lower_the_loss(model, task, overrides):
    scenario = model_scenario(model, task=task, **overrides)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tiny, generator = scenario.model(), seeded()
        optimizer = torch.optim.AdamW(tiny.parameters(), lr=1e-3)
        unseen = [scenario.batch(seeded(seed)) for seed in range(1, 5)]
        before = sum(scenario.loss(tiny.eval(), batch) for batch in unseen)
        for _ in range(8):
            scenario.loss(tiny.train(), scenario.batch(generator)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert sum(scenario.loss(tiny.eval(), batch) for batch in unseen) < before


def test_the_model_trains_with_dropout_on_batches_that_differ():
    scenario = model_scenario("roberta")
    tiny = scenario.model()
    assert tiny.training
    assert tiny.config.hidden_dropout_prob > 0
    one, other = (scenario.batch(seeded(rank)) for rank in range(2))
    assert not torch.equal(one["input_ids"], other["input_ids"])
    assert (one["labels"] != -100).any(dim=1).all()


def test_keep_inputs_takes_the_real_tokenizers_output():
    full = AutoConfig.for_model("roberta", num_labels=7)
    tiny = AutoModelForSequenceClassification.from_config(shrink_config(full, keep_inputs=True))
    assert tiny(torch.full((1, 500), full.vocab_size - 1)).logits.shape == (1, 7)
    assert (tiny.config.hidden_size, full.hidden_size) == (32, 768)


@pytest.mark.parametrize(("model", "shape"), [("llama", (2, 4096)), ("vit", (2, 3, 224, 224))])
def test_full_size_batches_can_be_fake(model, shape):
    full = model_scenario(model).origin.full_size(4096, 2)
    with FakeTensorMode():
        assert next(iter(full.batch(seeded()).values())).shape == shape


def test_the_task_is_the_one_that_the_model_was_saved_for(tmp_path):
    assert model_scenario("bert").name == "bert (masked-lm)"
    saved = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert model_scenario(str(tmp_path)).name.endswith("(sequence-classification)")


def test_what_was_not_exercised_is_said():
    assert any("audio tower" in note for note in model_scenario("qwen2_audio").origin.notes)
    assert not any("Not exercised" in note for note in model_scenario("llama").origin.notes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "llama", "task": "causal_lm"}, "did you mean causal-lm"),
        ({"model": "llama", "task": "seq2seq"}, "choose the task from causal-lm"),
        pytest.param(
            {"model": "wav2vec2"}, "no wav2vec2 model for any of", marks=needs("transformers>=5.17")
        ),
        ({"model": "llama", "fsdp": 3}, "choose 1 or 2"),
        ({"model": "llama", "precision": "fp8"}, "not a precision"),
        pytest.param(
            {"model": "voxtral_realtime"}, "cannot be shrunk", marks=needs("transformers>=5.17")
        ),
        ({"model": "vit", "patch_size": 1024, "image_size": 1024}, "cannot be shrunk.*still has"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(BadInput, match=message):
        model_scenario(**arguments)
