"""What a config means, asked of accelerate and Trainer themselves. Nothing is launched."""

import os
import socket

import pytest

from fixtures.configs import CONFIGS, rewritten
from fixtures.versions import FSDP2_IN_ACCELERATE, TRAINER_READS_THE_WHOLE_FILE, needs
from shardcheck.errors import BadInput
from shardcheck.hf import configured_scenario
from shardcheck.hf.config.launch_config import MeshShape
from shardcheck.hf.config.reading import read_config

LAST_YAML_LINE = "  fsdp_offload_params: false\n"
FIRST_JSON_KEY = '  "version": 2,\n'


def with_key(name, folder, line):
    """The config with one more key in its FSDP block, and that key's line."""
    anchor = FIRST_JSON_KEY if name.endswith(".json") else LAST_YAML_LINE
    path = rewritten(name, folder, (anchor, f"{anchor}  {line}\n"))
    return path, path.read_text().splitlines().index(f"  {line}") + 1


def notes_of(config):
    return "\n".join(config.notes)


@pytest.mark.parametrize(
    "name",
    ["fsdp1.yaml", "fsdp2.yaml", "fsdp1-hybrid.yaml", "fsdp2-hybrid.yaml", "trainer.json"],
)
def test_a_clean_config_has_no_warning(name):
    assert read_config(CONFIGS / name).findings == ()


def test_the_launchers_defaults_apply_and_not_the_plugins(tmp_path):
    path = tmp_path / "bare.yaml"
    path.write_text("distributed_type: FSDP\n")
    config = read_config(path)
    assert (config.settings.version, config.settings.wrap_policy) == (1, "NO_WRAP")
    assert "use_orig_params=true" in notes_of(config)
    assert config.environment["FSDP_SYNC_MODULE_STATES"] == "true"
    assert config.world_size == 2


@needs(TRAINER_READS_THE_WHOLE_FILE)
def test_trainer_defaults_to_fsdp2_with_transformer_wrapping(tmp_path):
    path = tmp_path / "bare.json"
    path.write_text("{}")
    settings = read_config(path).settings
    assert (settings.version, settings.wrap_policy) == (2, "TRANSFORMER_BASED_WRAP")


def test_old_spellings_mean_the_same(tmp_path):
    old = rewritten(
        "fsdp1.yaml", tmp_path, ("fsdp_sharding_strategy: FULL_SHARD", "sharding_strategy: 2")
    )
    config = read_config(old)
    assert (config.settings.strategy, config.findings) == ("SHARD_GRAD_OP", ())


@needs(FSDP2_IN_ACCELERATE)
def test_an_accelerate_config_may_be_json(tmp_path):
    path = tmp_path / "accelerate.json"
    path.write_text('{"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}}')
    config = read_config(path)
    assert (config.kind, config.settings.version) == ("accelerate", 2)


@pytest.mark.parametrize("name", ["fsdp1.yaml", "ddp.yaml", "trainer.json"])
@needs(FSDP2_IN_ACCELERATE)
def test_flags_override_the_file(name):
    config = read_config(CONFIGS / name, fsdp=2, wrap=["A", "B"], precision="fp16", world_size=3)
    assert (config.settings.version, config.settings.classes) == (2, ("A", "B"))
    assert config.environment["ACCELERATE_MIXED_PRECISION"] == "fp16"
    assert config.world_size == 3
    assert "overridden by --fsdp 2 --wrap A,B --precision fp16" in notes_of(config)


@needs(TRAINER_READS_THE_WHOLE_FILE)
def test_another_version_keeps_the_meaning_of_reshard_after_forward(tmp_path):
    assert read_config(CONFIGS / "trainer.json", fsdp=1).settings.strategy == "FULL_SHARD"
    change = ("sharding_strategy: FULL_SHARD", "reshard_after_forward: SHARD_GRAD_OP")
    config = read_config(rewritten("fsdp1.yaml", tmp_path, change), fsdp=2)
    assert config.settings.strategy == "reshard_after_forward=false"


def test_a_size_threshold_overrides_the_files_policy():
    settings = read_config(CONFIGS / "fsdp1.yaml", min_params=1000).settings
    assert (settings.wrap_policy, settings.min_params) == ("SIZE_BASED_WRAP", 1000)


@needs(FSDP2_IN_ACCELERATE)
def test_a_key_that_a_flag_makes_invalid_says_so(tmp_path):
    path, line = with_key("fsdp1.yaml", tmp_path, "fsdp_state_dict_type: LOCAL_STATE_DICT")
    with pytest.raises(BadInput, match=f":{line}: with these flags, .* fsdp_state_dict_type"):
        read_config(path, fsdp=2)


def test_the_callers_environment_is_neither_read_nor_changed(monkeypatch):
    monkeypatch.setenv("FSDP_ACTIVATION_CHECKPOINTING", "true")
    before = dict(os.environ)
    assert not read_config(CONFIGS / "trainer.json").settings.details["activation_checkpointing"]
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("name", "line", "fix"),
    [
        ("fsdp1.yaml", "fsdp_backward_prefetch_policy: BACKWARD_POST", "fsdp_backward_prefetch "),
        ("fsdp1.yaml", "fsdp_reshard_after_forward: false", "fsdp_sharding_strategy"),
        ("fsdp1.yaml", "fsdp_activation_checkpoint: true", "fsdp_activation_checkpointing"),
        ("fsdp1.yaml", "fsdp_limit_all_gathers: true", "no key replaces it"),
        ("fsdp1.yaml", "fsdp_min_num_params: 2000", "SIZE_BASED_WRAP"),
        ("fsdp1.yaml", "use_orig_params: false", "keep one"),
        ("fsdp2.yaml", "fsdp_sharding_strategy: SHARD_GRAD_OP", "fsdp_reshard_after_forward"),
        ("fsdp2.yaml", "fsdp_sharding_strategy: HYBRID_SHARD", "parallelism_config"),
        ("fsdp2.yaml", "fsdp_sync_module_states: true", "only if fsdp_version is 1"),
        ("trainer.json", '"fsdp_offload_params": true,', "cpu_offload"),
        ("trainer.json", '"use_orig_params": false,', "only if version is 1"),
    ],
)
def test_an_ignored_key_is_named_with_its_line_and_replacement(name, line, fix, tmp_path):
    path, number = with_key(name, tmp_path, line)
    (finding,) = read_config(path).findings
    assert (finding.check, finding.severity, finding.cause) == ("config", "warning", "ignored-key")
    assert line.partition(":")[0].strip('"') in finding.headline
    assert finding.location.line == number
    assert fix in finding.fix


def test_a_key_that_another_one_pins_still_counts(tmp_path):
    # Any other value is refused, since fsdp_cpu_ram_efficient_loading is on by default.
    path, _ = with_key("fsdp1.yaml", tmp_path, "fsdp_sync_module_states: true")
    assert read_config(path).findings == ()


@pytest.mark.parametrize(
    ("name", "old", "new", "line", "words"),
    [
        ("fsdp1.yaml", "params: true", "params: ture", 11, "true or false"),
        ("fsdp1.yaml", "FULL_SHARD", "FULL_SHARDED", 7, "did you mean FULL_SHARD?"),
        ("fsdp1.yaml", "FULL_SHARD", "9", 7, "SHARD_GRAD_OP"),
        ("fsdp1.yaml", "TRANSFORMER_BASED_WRAP", "TRANSFORMER", 8, "TRANSFORMER_BASED_WRAP"),
        ("fsdp1.yaml", "'no'", "bfloat16", 2, "bf16"),
        ("fsdp1.yaml", "type: FSDP", "type: fsdp", 1, "did you mean FSDP?"),
        ("fsdp1.yaml", "num_machines", "num_machine", 3, "did you mean num_machines?"),
        ("fsdp1.yaml", "processes: 2", "processes: 0", 4, "at least 1"),
        pytest.param(
            "fsdp1.yaml", "version: 1", "version: 3", 6, "1 or 2", marks=needs(FSDP2_IN_ACCELERATE)
        ),
        ("fsdp1.yaml", "use_orig_params: true", "sync_module_states: false", 11, "to true"),
        ("fsdp2.yaml", "forward: true", "forward: FULL_SHARD", 7, "true or false"),
        ("fsdp2-hybrid.yaml", "tp_size: 2", "tp_size: 4", 3, "does not match num_processes"),
        ("trainer.json", "TRANSFORMER_BASED_WRAP", "no_wrap", 3, "did you mean NO_WRAP?"),
        ("trainer.json", '"cpu_offload": false', '"xla": true', 5, "XLA"),
    ],
)
def test_a_rejection_gives_the_line_and_the_fix(name, old, new, line, words, tmp_path):
    path = rewritten(name, tmp_path, (old, new))
    with pytest.raises(BadInput) as caught:
        read_config(path)
    assert caught.value.cause.startswith(f"{path}:{line}: ")
    assert words in str(caught.value)


def test_a_class_that_is_not_in_the_model_gives_the_line_and_the_closest(tmp_path):
    path, line = with_key("fsdp1.yaml", tmp_path, "fsdp_transformer_layer_cls_to_wrap: LlamaBlock")
    with pytest.raises(BadInput, match=f"(?s):{line}: .*LlamaBlock.*LlamaDecoderLayer"):
        configured_scenario("llama", path)


def test_a_config_with_fsdp_off_points_at_its_line():
    config = read_config(CONFIGS / "ddp.yaml")
    assert "ACCELERATE_USE_FSDP" not in config.environment
    assert [(found.cause, found.location.line) for found in config.findings] == [("fsdp-off", 2)]


@pytest.mark.parametrize("name", ["fsdp1-hybrid.yaml", "fsdp2-hybrid.yaml"])
def test_a_cluster_is_scaled_down_and_stays_hybrid(name):
    config = read_config(CONFIGS / name, obstacle=lambda *_: "it is left out")
    assert (config.world_size, config.shape.on(config.world_size).shards) == (4, 2)
    assert "64 ranks on 8 machines" in notes_of(config)
    assert "4 local ranks (2 replicas of 2 shards)" in notes_of(config)
    assert "leaves one replica" in notes_of(read_config(CONFIGS / name, world_size=3))


@pytest.mark.parametrize(
    ("ranks", "shape"), [(64, (8, 8)), (16, (2, 8)), (8, (2, 4)), (6, (2, 3)), (5, (1, 5))]
)
def test_a_hybrid_shape_on_other_numbers_of_ranks(ranks, shape):
    assert MeshShape(replicas=8, shards=8).on(ranks) == shape


def test_the_configs_address_is_never_contacted_or_passed_on(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        port = str(listener.getsockname()[1])
        config = read_config(rewritten("fsdp1-hybrid.yaml", tmp_path, ("29500", port)))
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not {port, "127.0.0.1"} & set(config.environment.values())


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("fsdp1.yaml", "'no'", "fp16", "the fp16 loss scaler"),
        ("fsdp1.yaml", "'no'", "fp8", "fp8 (bf16 is used instead)"),
        ("fsdp1.yaml", "offload_params: false", "offload_params: true", "offloading parameters"),
        ("fsdp1.yaml", "num_machines: 1", "dynamo_backend: INDUCTOR", "torch.compile (inductor)"),
    ],
)
def test_what_cannot_be_exercised_is_listed(name, old, new, words, tmp_path):
    config = read_config(rewritten(name, tmp_path, (old, new)))
    assert any(note.startswith("Not exercised") and words in note for note in config.notes)
    assert not [name for name in config.environment if "DYNAMO" in name]


@needs("accelerate>=1.10")
@pytest.mark.parametrize(
    ("dimension", "ranks", "sizes"),
    [
        ("tp", None, (2, 2, 1, 2)),
        ("tp", 64, (8, 4, 1, 2)),
        ("tp", 4, (1, 2, 1, 2)),
        ("tp", 2, (1, 2, 1, 1)),
        ("cp", None, (2, 2, 2, 1)),
        ("cp", 2, (1, 1, 2, 1)),
        ("cp", 3, (1, 3, 1, 1)),
    ],
)
def test_every_dimension_that_fits_reaches_the_ranks(dimension, ranks, sizes, tmp_path):
    path = rewritten("fsdp2-hybrid.yaml", tmp_path, ("tp_size", f"{dimension}_size"))
    config = read_config(path, world_size=ranks)

    names = ("DP_REPLICATE", "DP_SHARD", "CP", "TP")
    assert tuple(int(config.environment[f"PARALLELISM_CONFIG_{n}_SIZE"]) for n in names) == sizes
    assert (f"parallelism ({dimension}_size 2)" in notes_of(config)) == (sizes[2:] == (1, 1))
