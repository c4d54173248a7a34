"""`shardcheck run` with the flags of torchrun, torch.distributed.launch and accelerate launch."""

import json
import shlex

import pytest

from fixtures.processes import ROOT
from fixtures.scripts import FOLDER
from shardcheck.cli.launch_line import split_line
from shardcheck.engine.launchers import read_line
from shardcheck.programs.script.launch import Launch

slow = pytest.mark.slow
OWN_FLAGS = {"-n": True, "-m": False, "--shrink": False, "--log": True}
FSDP2_YAML = ROOT / "fixtures" / "configs" / "fsdp2.yaml"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(cli, project):
    """Checks one step of a script in fixtures/scripts, and returns the JSON report."""

    def check(flags, script, *arguments):
        outputs = "--json", "report.json", "--log", "log.txt"
        result = cli(
            "run", "--steps", 1, *shlex.split(flags), *outputs, FOLDER / script, *arguments
        )
        assert result.exit_code in (0, 1), result.stdout + result.stderr
        report = json.loads((project / "report.json").read_text())
        return report | {"output": (project / "log.txt").read_text()}

    return check


def launch_seen(report):
    return json.loads(report["output"].partition("launch:")[2].splitlines()[0])


@pytest.mark.parametrize(
    ("line", "own", "launch"),
    [
        ("-n 2 t.py --nnodes 3", "-n 2 t.py --nnodes 3", Launch()),
        ("--standalone --shrink --nproc_per_node 4 t.py", "--shrink t.py", Launch(4)),
        (
            "--nnode=1 --nproc_per_node=3 --master_port 0 --log a --log-dir b t.py",
            "--log a t.py",
            Launch(3),
        ),
        ("torchrun --nnodes 2:4 --nproc-per-node=8 -n2 -m t", "-n2 -m t", Launch(16, nodes=2)),
        (
            "--rdzv_id=7 --rdzv-endpoint localhost:0 --role r t.py",
            "t.py",
            Launch(role="r", run_id="7"),
        ),
        ("python -u -m torch.distributed.launch t.py", "t.py", Launch(passes_local_rank=True)),
        ("-m torch.distributed.launch --use_env t.py", "t.py", Launch()),
        ("python3 -m t python", "-m t python", Launch()),
    ],
)
def test_a_line_of_torchrun_is_understood(line, own, launch):
    ours, theirs = split_line(line.split(), OWN_FLAGS)

    assert (ours, read_line(theirs, None)) == (own.split(), launch)


def test_torchruns_flags_set_the_ranks_and_the_old_launcher_passes_local_rank(run):
    line = "python -m torch.distributed.launch --nproc_per_node=3 --master_addr localhost"
    report = run(line, "reports_its_launch.py", "--nnodes", "9")

    assert (report["verdict"], report["world_size"]) == ("pass", 3)
    assert launch_seen(report)["arguments"] == ["--local-rank=0", "--nnodes", "9"]
    assert launch_seen(report)["environment"]["MASTER_ADDR"] == "127.0.0.1"


@slow
@pytest.mark.parametrize(
    ("flags", "ranks", "note"),
    [
        ("--nproc_per_node=gpu", 2, "depends on the machine"),
        ("--nproc_per_node 8 -n 2", 2, "is for 8 ranks on 1 node"),
        ("--nnodes 4 --nproc_per_node 8", 4, "is for 32 ranks on 4 nodes"),
    ],
)
def test_a_note_says_when_the_ranks_are_not_those_of_the_line(run, flags, ranks, note):
    report = run(flags, "reports_its_launch.py")

    assert (report["verdict"], report["world_size"]) == ("pass", ranks)
    assert note in " ".join(report["notes"])


@slow
def test_accelerates_flags_switch_fsdp_on_without_a_file(run):
    pytest.importorskip("accelerate", minversion="1.6")
    flags = "--use_fsdp --fsdp_version 2 --mixed_precision bf16 --main_process_port 0"
    report = run(f"accelerate launch {flags}", "accelerated.py")

    assert (report["verdict"], report["fsdp"]["version"]) == ("pass", 2)
    assert "precision bf16" in report["output"]


@slow
def test_accelerates_flags_override_its_config_file(run):
    pytest.importorskip("accelerate", minversion="1.6")
    flags = "--num-processes 3 --mixed_precision no --fsdp_transformer_layer_cls_to_wrap Linear"
    report = run(f"--config_file {FSDP2_YAML} {flags}", "accelerated.py")

    assert (report["verdict"], report["world_size"]) == ("pass", 3)
    assert "TRANSFORMER_BASED_WRAP of Linear" in " ".join(report["notes"])
    assert "precision no" in report["output"]


@slow
@pytest.mark.parametrize(
    "flags", ["--fsdp_use_orig_params 1", f"--config {FSDP2_YAML} --multi_gpu"]
)
def test_flags_that_leave_fsdp_off_are_named(run, flags):
    pytest.importorskip("accelerate")
    report = run(flags, "accelerated.py")

    assert {"not-sharded", "fsdp-off"} <= {finding["cause"] for finding in report["findings"]}


@slow
def test_accelerate_launch_reads_its_default_config(run, project, monkeypatch):
    pytest.importorskip("accelerate")
    (folder := project / "home" / "accelerate").mkdir(parents=True)
    (folder / "default_config.yaml").write_text("distributed_type: FSDP\nnum_processes: 2")
    monkeypatch.setenv("HF_HOME", str(folder.parent))
    report = run("accelerate launch", "accelerated.py")

    assert (report["verdict"], report["fsdp"]["version"]) == ("pass", 1)
    assert "default_config.yaml" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nproc_per_nod3 2", "did you mean --nproc_per_node?"),
        ("--shrnk", "did you mean --shrink?"),
        ("--nproc_per_node many", "number of processes on a node is 'many'"),
        ("--nnodes 3:2", "--nnodes is '3:2'"),
        ("--master_port x", "invalid int value: 'x'"),
        ("--rdzv x", "ambiguous option"),
        ("OMP_NUM_THREADS=8 torchrun", "put it before `shardcheck`"),
        ("srun python", "leave out srun"),
    ],
)
def test_a_bad_line_exits_2(cli, line, words):
    result = cli("run", *line.split(), FOLDER / "accelerated.py")

    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--use_deepspeed --zero_stage 3", "trains with DeepSpeed"),
        ("--use_fsdp --multi_gpu", "refuses --use_fsdp together with --multi_gpu"),
        ("--mixed_precision bf17", "invalid choice: 'bf17'"),
        ("--num_processes 0", "number of processes is 0"),
        ("--num_processes 4 --nproc_per_node 2", "keep the flags of one launcher"),
        ("--config a.yaml --config_file b.yaml", "Both --config and --config_file"),
        ("--use_fsdp --fsdp_sharding_strategy FULL_SHART", "did you mean FULL_SHARD?"),
    ],
)
def test_a_bad_line_of_accelerate_exits_2(cli, line, words):
    pytest.importorskip("accelerate")
    result = cli("run", *line.split(), FOLDER / "accelerated.py")

    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
