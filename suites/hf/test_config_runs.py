"""Configs that are run through real accelerate and Trainer."""

import pytest

from fixtures.configs import CONFIGS, rewritten
from fixtures.versions import needs
from shardcheck import verify
from shardcheck.hf import configured_scenario
from shardcheck.integrations.accelerate import why_no_tensor_parallel

slow = pytest.mark.slow


def check(model, config, steps=3, **flags):
    return verify(configured_scenario(model, CONFIGS / config, **flags), steps=steps)


def test_accelerates_fsdp2_checkpointing_fault_is_found_from_the_file_alone():
    report = check("gpt2", "fsdp2-checkpointing.yaml")
    assert (report.verdict, report.causes) == ("fail", ["checkpoint-rng"])


def test_the_same_file_passes_under_fsdp1_which_keeps_the_masks():
    report = check("gpt2", "fsdp2-checkpointing.yaml", fsdp=1)
    assert (report.verdict, report.findings, report.fsdp_version) == ("pass", (), 1)


@slow
@needs("accelerate>=1.15")
def test_a_class_around_the_embedding_is_sharded_too_early_by_accelerates_fsdp2():
    report = check("llama", "fsdp2.yaml", wrap=["LlamaModel", "LlamaDecoderLayer"])
    assert (report.verdict, report.causes) == ("fail", ["wrap-order"])
    assert "embed_tokens is sharded after the LlamaModel" in report.findings[0].headline


@slow
def test_the_same_file_passes_without_dropout():
    report = check("llama", "fsdp2-checkpointing.yaml")
    assert (report.verdict, report.findings) == ("pass", ())


def test_an_fsdp2_config_passes_and_says_what_it_read():
    report = check("llama", "fsdp2.yaml")
    assert (report.verdict, report.findings, report.exact) == ("pass", (), True)
    assert (report.fsdp_version, report.world_size, report.checks["config"]) == (2, 2, "pass")
    assert any("FSDP2" in note and "bf16" in note for note in report.notes)


def test_a_config_with_fsdp_off_is_not_sharded():
    report = check("llama", "ddp.yaml")
    assert report.verdict == "fail"
    assert set(report.causes) == {"not-sharded", "fsdp-off"}


@pytest.mark.parametrize(
    "version", [pytest.param(2, marks=needs("transformers>=5")), pytest.param(1, marks=slow)]
)
def test_a_trainer_config_passes(version, tmp_path):
    path = tmp_path / "fsdp_config.json"
    path.write_text(f'{{"version": {version}}}')
    report = check("llama", path)
    assert (report.verdict, report.findings, report.fsdp_version) == ("pass", (), version)
    assert report.units > 1


@slow
def test_trainer_shows_the_checkpointing_fault_too(tmp_path):
    change = ('"cpu_offload": false', '"activation_checkpointing": true')
    assert check("gpt2", rewritten("trainer.json", tmp_path, change)).causes == ["checkpoint-rng"]


@slow
@pytest.mark.parametrize("config", ["fsdp1-hybrid.yaml", "fsdp2-hybrid.yaml"])
def test_a_cluster_config_passes_on_four_ranks(config):
    report = check("llama", config, world_size=4)
    assert (report.verdict, report.findings, report.world_size) == ("pass", (), 4)


@slow
@pytest.mark.parametrize("config", ["fsdp1.yaml", "fsdp2.yaml"])
def test_offloading_passes(config, tmp_path):
    path = rewritten(config, tmp_path, ("offload_params: false", "offload_params: true"))
    report = check("llama", path)
    assert (report.verdict, report.exact) == ("pass", True)


@slow
def test_a_size_threshold_selects_what_it_would_at_full_size():
    # In the 7B Llama, 100M parameters select the MLPs; in the tiny one they would select nothing.
    report = check("llama", "by-size.yaml")
    assert (report.verdict, report.findings) == ("pass", ())
    assert report.units > 2


@slow
@pytest.mark.parametrize("config", ["fsdp1.yaml", "fsdp2.yaml", "trainer.json"])
def test_lora_passes(config):
    pytest.importorskip("peft")
    report = check("llama", config, lora=True)
    assert (report.verdict, report.findings) == ("pass", ())


@slow
def test_lora_with_flat_parameters_needs_and_gets_pefts_policy(tmp_path):
    # Without it, frozen and trainable weights would share a flat parameter, which FSDP1 refuses.
    pytest.importorskip("peft")
    path = rewritten("fsdp1.yaml", tmp_path, ("orig_params: true", "orig_params: false"))
    assert check("llama", path, lora=True).verdict == "pass"


@slow
@needs("accelerate>=1.10")
def test_context_parallelism_gives_the_loss_of_one_rank():
    report = check("llama", "fsdp2-context.yaml")

    assert (report.verdict, report.findings) == ("pass", ()), str(report)
    assert report.to_dict()["parallelism"] == {"kinds": ["FSDP2", "CP"], "mesh": {"cp": 2}}
    alone = check("llama", "fsdp2.yaml", precision="fp32", world_size=1)
    assert report.fsdp_loss == pytest.approx(alone.fsdp_loss, rel=1e-4)


@slow
@needs("accelerate>=1.10")
def test_tensor_parallelism_runs_unless_the_libraries_cannot(tmp_path):
    # accelerate 1.10 cannot broadcast weights over a mesh of several dimensions.
    change = ("fsdp_version: 2", "fsdp_version: 2\n  fsdp_cpu_ram_efficient_loading: false")
    report = check("llama", rewritten("fsdp2-hybrid.yaml", tmp_path, change), world_size=4)

    assert report.ok, str(report)
    is_broken = any("A real job crashes" in note for note in report.notes)
    assert is_broken == (why_no_tensor_parallel() is not None)
    assert ("TP" in report.parallelism.kinds) != is_broken
