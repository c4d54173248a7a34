"""One file, as each version of accelerate and transformers reads it."""

import json
from importlib.metadata import version

import pytest

from fixtures.configs import CONFIGS
from fixtures.versions import has, needs
from shardcheck import BadInput
from shardcheck.hf.config.reading import read_config
from shardcheck.hf.config.settings import trainer_settings

FOR_TRANSFORMERS_4 = {"fsdp_min_num_params": 1000, "activation_checkpointing": True}


@pytest.fixture
def old_file(tmp_path):
    (path := tmp_path / "fsdp_config.json").write_text(json.dumps(FOR_TRANSFORMERS_4))
    return path


@pytest.mark.parametrize(
    ("file", "package"), [("fsdp1.yaml", "accelerate"), (None, "transformers")]
)
def test_the_note_names_the_version_that_read_the_file(file, package, old_file):
    config = read_config(CONFIGS / file if file else old_file)
    assert f"({package} {version(package)})" in config.notes[0]


@needs("transformers<5")
def test_transformers_4_reads_fsdp1_and_wraps_by_size(old_file):
    config = read_config(old_file)
    settings = config.settings
    assert (settings.version, settings.wrap_policy) == (1, "SIZE_BASED_WRAP")
    assert (settings.min_params, settings.details["activation_checkpointing"]) == (1000, True)
    assert config.findings == ()
    assert any("'full_shard auto_wrap' was assumed" in note for note in config.notes)


@needs("transformers>=5.17")
def test_transformers_5_reads_the_same_file_as_fsdp2_and_says_so(old_file):
    config = read_config(old_file)
    assert (config.settings.version, config.settings.wrap_policy) == (2, "TRANSFORMER_BASED_WRAP")
    assert [finding.cause for finding in config.findings] == ["ignored-key"]
    assert any("no `version`" in note for note in config.file_notes)


@needs("transformers<5")
def test_under_transformers_4_the_fsdp_string_decides():
    settings = trainer_settings(FOR_TRANSFORMERS_4, "shard_grad_op offload")
    assert (settings.strategy, settings.offload) == ("SHARD_GRAD_OP", True)
    assert settings.wrap_policy == "NO_WRAP"


@needs("transformers<5")
def test_under_transformers_4_a_newer_files_keys_are_ignored_aloud():
    fixes = {each.headline: each.fix for each in read_config(CONFIGS / "trainer.json").findings}
    assert "upgrade to transformers 5" in fixes["Trainer ignores version"]
    assert "is offload" in fixes["Trainer ignores cpu_offload"]


def test_a_flag_replaces_the_files_wrapping(old_file):
    config = read_config(old_file, wrap=["Block"])
    assert config.settings.wrap_policy == "TRANSFORMER_BASED_WRAP"
    assert config.settings.classes == ("Block",)


def test_an_accelerate_without_fsdp2_runs_fsdp1_and_says_so():
    config = read_config(CONFIGS / "fsdp2.yaml")
    warned = "accelerate ignores fsdp_version" in [each.headline for each in config.findings]
    assert (config.settings.version, warned) == ((1, True) if has("accelerate<1.6") else (2, False))


@needs("accelerate<1.6")
def test_fsdp2_cannot_be_asked_of_such_an_accelerate():
    with pytest.raises(BadInput, match=r"cannot take FSDP2(?s:.*)accelerate 1\.6"):
        read_config(CONFIGS / "fsdp1.yaml", fsdp=2)
