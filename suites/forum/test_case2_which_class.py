"""Forum case 2: which class do I wrap?"""

import pytest
from accelerate import FullyShardedDataParallelPlugin

from fixtures.configs import CONFIGS
from fixtures.forum import which_class
from shardcheck import verify
from shardcheck.errors import BadInput
from shardcheck.hf import configured_scenario, model_scenario

slow = pytest.mark.slow

FAMILIES = {
    "roberta": ("masked-lm", "RobertaLayer"),
    "bert": ("masked-lm", "BertLayer"),
    "t5": ("seq2seq", "T5Block"),
    "gpt2": ("causal-lm", "GPT2Block"),
    "llama": ("causal-lm", "LlamaDecoderLayer"),
    "codegen": ("causal-lm", "CodeGenBlock"),
    "qwen2": ("causal-lm", "Qwen2DecoderLayer"),
}


def wrapped_by_name(family, precision):
    task, name = FAMILIES[family]
    return configured_scenario(
        family, CONFIGS / "fsdp1.yaml", task=task, wrap=[name], precision=precision
    )


def true_warnings(family, precision):
    """accelerate's FSDP1 rounds buffers too, and so these models' rotary frequencies."""
    return ["lossy-cast"] if precision == "bf16" and family in ("llama", "qwen2") else []


def test_the_posters_config_passes_once_it_names_the_layer():
    report = verify(which_class.fixed, steps=3)
    assert (report.verdict, report.fsdp_version, report.causes) == ("pass", 1, ["ignored-key"])
    assert "fsdp_backward_prefetch_policy" in report.findings[0].headline
    assert report.units > 1


def test_with_no_class_named_accelerates_fsdp1_splits_the_tied_head():
    report = verify(which_class.as_posted, steps=3)
    assert (report.verdict, report.checks["completes"]) == ("fail", "fail")
    assert "broken-tie" in report.causes
    assert any(note.endswith("name RobertaLayer.") for note in report.notes)


@slow
def test_accelerates_fsdp2_raises_on_the_tied_bias():
    report = verify(which_class.fsdp2, steps=3)
    assert (report.verdict, report.checks["completes"]) == ("fail", "fail")
    assert any("decoder.bias" in str(finding) for finding in report.findings)


@slow
def test_plain_fully_shard_handles_the_tied_head():
    report = verify(which_class.plain_fully_shard, steps=3)
    assert (report.verdict, report.findings, report.exact) == ("pass", (), True)


@slow
@pytest.mark.parametrize(
    "name",
    ["no_policy", *(pytest.param(n, marks=slow) for n in ("root_class", "no_default_class"))],
)
def test_the_silent_mistakes_leave_one_unit(name):
    report = verify(getattr(which_class, name), steps=2)
    assert (report.verdict, report.units) == ("pass", 1)
    assert "single-unit" in report.causes


def test_a_class_without_a_policy_is_pointed_out():
    (finding,) = which_class.no_policy.origin.findings
    assert "fsdp_auto_wrap_policy to TRANSFORMER_BASED_WRAP" in finding.fix


@pytest.mark.parametrize("guess", ["LlamaLayer", "llamadecoderlayer"])
def test_a_wrong_name_gets_the_hint_that_accelerate_does_not_give(guess):
    plugin = FullyShardedDataParallelPlugin(
        auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=[guess]
    )
    with pytest.raises(ValueError, match=guess) as unhelpful:
        plugin.set_auto_wrap_policy(model_scenario("llama").model())
    assert "LlamaDecoderLayer" not in str(unhelpful.value)
    with pytest.raises(BadInput, match="LlamaDecoderLayer"):
        configured_scenario("llama", which_class.POSTED, wrap=[guess])


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_models_list_the_right_name(family):
    task, name = FAMILIES[family]
    assert name in model_scenario(family, task=task).model()._no_split_modules


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_right_name_is_exact_on_two_ranks(family, precision):
    report = verify(wrapped_by_name(family, precision), steps=3)
    assert (report.verdict, report.exact) == ("pass", True)
    assert [finding.cause for finding in report.findings] == true_warnings(family, precision)
    assert report.units > 1


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_right_name_passes_on_three_ranks(family, precision):
    report = verify(wrapped_by_name(family, precision), world_size=3, steps=3)
    assert (report.verdict, report.world_size) == ("pass", 3)
    assert [finding.cause for finding in report.findings] == true_warnings(family, precision)
