"""The faults of stock models and of accelerate that docs/hugging-face.md lists, and their fixes."""

import pytest

from fixtures.configs import CONFIGS
from shardcheck import verify
from shardcheck.hf import configured_scenario, model_scenario

pytestmark = pytest.mark.slow


def errors(report):
    return [finding.cause for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("model", ["m2m_100", "nllb-moe"])
def test_ranks_that_drop_different_layers_disagree(model):
    dropping = model_scenario(model)
    assert any("encoder_layerdrop" in note for note in dropping.origin.notes)
    assert errors(verify(dropping)) == ["collective-mismatch"]
    assert verify(model_scenario(model, encoder_layerdrop=0.0, decoder_layerdrop=0.0)).ok


def test_an_expert_that_one_rank_skips_breaks_fsdp2_only():
    assert errors(verify(model_scenario("switch_transformers"))) == ["collective-mismatch"]
    assert verify(model_scenario("switch_transformers", fsdp=1)).ok


def test_layers_that_are_never_called_cannot_be_units():
    assert errors(verify(model_scenario("squeezebert"), steps=1)) == ["bypassed-forward"]
    assert verify(model_scenario("squeezebert", wrap=["SqueezeBertEncoder"]), steps=1).ok


@pytest.mark.parametrize(
    ("attention", "verdict", "causes"),
    [("lsh", "fail", ["checkpoint-rng"]), ("local", "inconclusive", [])],
)
def test_reformer_replays_its_masks_unless_it_hashes(attention, verdict, causes):
    scenario = model_scenario("reformer", wrap=["ReformerEncoder"], attn_layers=[attention] * 2)
    report = verify(scenario, steps=1)
    assert (report.verdict, errors(report)) == (verdict, causes)


def test_accelerates_fsdp2_splits_t5s_shared_embedding():
    assert errors(verify(configured_scenario("t5", CONFIGS / "fsdp2.yaml"))) == ["broken-tie"]
    assert verify(configured_scenario("t5", CONFIGS / "fsdp1.yaml"), steps=2).ok


def test_accelerates_fsdp2_cannot_wrap_vits_default_classes():
    assert errors(verify(configured_scenario("vit", CONFIGS / "fsdp2.yaml"))) == ["wrap-order"]
    assert verify(configured_scenario("vit", CONFIGS / "fsdp2.yaml", wrap=["ViTLayer"]), steps=2).ok


def test_accelerates_fsdp1_rounds_the_rotary_frequencies():
    report = verify(configured_scenario("llama", CONFIGS / "fsdp1.yaml", precision="bf16"), steps=1)
    assert (report.verdict, report.causes) == ("pass", ["lossy-cast"])


def test_accelerates_fsdp2_selects_a_list_of_layers_by_size():
    report = verify(configured_scenario("llama", CONFIGS / "by-size.yaml", fsdp=2))
    assert report.verdict == "fail"
    assert "does not support containers" in report.findings[0].message
