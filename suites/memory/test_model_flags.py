"""What `--model` is predicted with: its checkpoint's dtype, adapters, optimizer and mesh."""

import json

import pytest

from fixtures.configs import CONFIGS
from fixtures.versions import needs

WIDTH, LAYERS, RANKS = 2048, 2, 8
IN_LAYERS = LAYERS * (4 + 3 * 4) * WIDTH * WIDTH
PARAMETERS = IN_LAYERS + 2 * 8000 * WIDTH
"""Without the norms."""
CONFIG = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": WIDTH,
    "intermediate_size": 4 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": 32,
    "vocab_size": 8000,
}
slow = pytest.mark.slow
has_meshes = needs("accelerate>=1.10")


@pytest.fixture
def memory(cli, tmp_path):
    def run(*flags, command="memory", **config):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
        file = tmp_path / "report.json"
        done = cli(command, "--model", tmp_path, "-n", RANKS, "--json", file, *flags)
        assert done.exit_code == 0, done.stdout + done.stderr
        return json.loads(file.read_text())

    return run


@pytest.mark.parametrize(
    ("flags", "weight", "state"),
    [
        ("", 2, 4),
        pytest.param("--precision bf16", 4, 8, marks=slow),
        pytest.param("--precision fp32", 4, 8, marks=slow),
        pytest.param("--weights fp32", 4, 8, marks=slow),
        pytest.param("--weights bf16 --precision bf16", 2, 4, marks=slow),
        pytest.param(f"--config {CONFIGS}/fsdp1.yaml --precision bf16", 4, 8, marks=slow),
        pytest.param("--tp 2 --precision bf16", 4, 8, marks=[slow, has_meshes]),
        pytest.param("--optimizer sgd", 2, 0, marks=slow),
        pytest.param("--optimizer sgd-momentum", 2, 2, marks=slow),
        pytest.param("--optimizer adamw-8bit", 2, 2 + 8 / 256, marks=slow),
    ],
)
def test_the_bytes_for_each_parameter(memory, flags, weight, state):
    predicted = memory(*flags.split())["memory"]
    each = [predicted[f"{part}_bytes"] * RANKS / PARAMETERS for part in ("parameters", "optimizer")]
    assert each == pytest.approx([weight, state], rel=0.001)


@slow
def test_master_weights_that_accelerate_makes_on_the_host_are_not_counted_whole(memory):
    predicted = memory("--config", CONFIGS / "fsdp2.yaml")["memory"]
    assert predicted["loading_bytes"] < 2 * predicted["parameters_bytes"]


@slow
@pytest.mark.parametrize(
    ("flags", "config"),
    [("--weights 4bit", {}), ("", {"quantization_config": {"load_in_4bit": True}})],
)
def test_4_bit_layers_are_sharded_and_their_scales_are_not(memory, flags, config):
    predicted = memory("--lora-rank", 32, "--lora-targets", "o_proj", *flags.split(), **config)
    adapters = 4 * LAYERS * 2 * 32 * WIDTH
    sharded = IN_LAYERS / 2 + 2 * (PARAMETERS - IN_LAYERS) + adapters
    expected = {"parameters": sharded / RANKS + IN_LAYERS / 16, "optimizer": 2 * adapters / RANKS}
    found = {part: predicted["memory"][f"{part}_bytes"] for part in expected}
    assert found == pytest.approx(expected, rel=0.001)


@slow
@has_meshes
@pytest.mark.parametrize(
    ("flags", "mesh", "share"),
    [
        ("--cp 4", {"dp_shard": 2, "cp": 4}, 0.3),
        ("--tp 4", {"dp_shard": 2, "tp": 4}, 0.7),
        ("--tp 4 --lora", {"dp_shard": 2, "tp": 4}, 0.7),
        (f"--config {CONFIGS}/fsdp2-hybrid.yaml", {"dp_replicate": 2, "dp_shard": 2, "tp": 2}, 0.8),
    ],
)
def test_a_split_model_or_sequence_has_fewer_activations(memory, flags, mesh, share):
    whole, split = (memory("--seq-len", 8192, "--unpadded", *each) for each in ([], flags.split()))
    assert split["parallelism"]["mesh"] == mesh
    assert split["memory"]["activations_bytes"] < share * whole["memory"]["activations_bytes"]


@slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--weights fp32", ""),
        ("--weights fp32 --seq-len 64", "--seq-len 64"),
        pytest.param(
            "--weights fp32 --config WITHOUT_TP",
            f"--config {CONFIGS}/fsdp2-hybrid.yaml",
            marks=has_meshes,
        ),
    ],
)
def test_a_baseline_of_version_1_has_fp32_weights_and_no_tp(memory, tmp_path, old, new):
    path, without_tp = tmp_path / "baseline.json", tmp_path / "without.yaml"
    hybrid = (CONFIGS / "fsdp2-hybrid.yaml").read_text()
    without_tp.write_text(hybrid.replace("tp_size: 2", "tp_size: 1").replace("64", "32"))
    old = old.replace("WITHOUT_TP", str(without_tp))
    memory(*old.split(), "--baseline", path, "--update", command="plan")
    document = json.loads(path.read_text()) | {"version": 1}
    del document["checkpointed"]
    path.write_text(json.dumps(document))

    assert memory(*new.split(), "--baseline", path, command="plan")["plan_changes"] == []
    assert memory(*new.split(), "--baseline", path, "--update", command="plan")["plan_changes"]
    assert json.loads(path.read_text())["version"] == 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--weights 4bit", "add --lora"),
        ("--lora-rank 0", "at least 1"),
        ("--lora-targets ,", "names no layer"),
        pytest.param("--lora-targets q_porj,v_proj", "did you mean q_proj?", marks=slow),
        pytest.param("--tp 3 -n 8", "a multiple of 3", marks=has_meshes),
        pytest.param("--cp 0", "at least 1", marks=has_meshes),
        pytest.param("--tp 2 --fsdp 1", "needs FSDP2", marks=has_meshes),
        pytest.param("--tp 3 -n 6", "32, is no multiple of 3", marks=[has_meshes, slow]),
    ],
)
def test_bad_input(cli, flags, said):
    done = cli("memory", "--model", "llama", *flags.split())
    assert (done.exit_code, said in done.stderr) == (2, True), done.stderr
