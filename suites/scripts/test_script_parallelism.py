"""Every parallelism runs on a CPU, and a pipeline that hangs is explained."""

import math
import re

import pytest

from fixtures.configs import CONFIGS
from fixtures.scripts import check, set_ups
from fixtures.versions import needs
from shardcheck import BadInput

slow = pytest.mark.slow


@pytest.mark.parametrize("name", set_ups("gpu_parallelism.py", {"nccl_collectives"}))
def test_code_for_cuda_and_nccl_gets_their_results(name):
    report = check("gpu_parallelism.py", name, steps=2, device="cpu")

    assert report.ok, f"{report}\n{report.output}"


def pipeline(name, *args, ranks=2):
    return check("pipelines.py", name, *args, steps=2, world_size=ranks, fsdp_optional=True)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("two_optimizers", 2),
        pytest.param("gpipe", 2, marks=slow),
        pytest.param("one_forward_one_backward", 4, marks=slow),
        pytest.param("interleaved", 3, marks=slow),
        pytest.param("zero_bubble", 2, marks=slow),
        pytest.param("loss_with_its_own_backward", 2, marks=slow),
        pytest.param("ring", 3, marks=slow),
        pytest.param("slow_with_open_transfers", 2, marks=slow),
    ],
)
def test_a_correct_pipeline_passes(name, ranks):
    report = pipeline(name, ranks=ranks)

    assert (report.verdict, report.checks["updates-match"], report.steps) == ("pass", "pass", 2), (
        str(report)
    )


LINE = r"at \S*pipelines\.py:\d+"
HANGS = {
    "other_size": f"0: send number 1 to rank 1, of 64 .*{LINE}.*1: recv number 1 .* of 32 .*{LINE}",
    "one_send_too_many": f"0: waits in send number 3 .*{LINE}; .* 2 .*1: waits in barrier {LINE}",
    "other_micro_batches": f"0: waits in recv .*{LINE}.*1: waits in recv .*{LINE}",
    "both_receive_first": f"0: waits in recv number 1 .*{LINE}.*1: waits in recv number 1 ",
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "one_send_too_many" else slow) for name in HANGS],
)
def test_a_hang_names_the_ranks_and_lines(name):
    report = pipeline(name)

    assert report.causes == ["collective-mismatch"], str(report)
    assert re.search(HANGS[name], report.findings[0].message, re.DOTALL), str(report)


@slow
@pytest.mark.parametrize("name", HANGS)
def test_its_twin_passes(name):
    report = pipeline(name, "--fixed")

    assert (report.verdict, report.checks["updates-match"], report.steps) == ("pass", "pass", 2), (
        str(report)
    )


@pytest.mark.parametrize(
    ("name", "heading"),
    [
        ("sharded_tensor_parallel", "FSDP2 x TP, 3 units, mesh data=2 x model=2, 4 ranks"),
        pytest.param("hybrid", "FSDP1, 3 units, mesh dp_replicate=2 x dp_shard=2, 4 ", marks=slow),
        pytest.param("replicated", "DDP, 4 ranks", marks=slow),
        pytest.param("stages", "FSDP2 x PP, 1 unit, mesh pp=2 x dp=2, 4 ranks", marks=slow),
        pytest.param("context", "FSDP2 x CP, 3 units, mesh dp=2 x cp=2, 4 ranks", marks=slow),
        pytest.param("experts", "EP, mesh ep=4, 4 ranks", marks=slow),
    ],
)
def test_the_report_shows_the_mesh(name, heading):
    report = check("meshes.py", name, steps=2, world_size=4, fsdp_optional=True)

    assert f"meshes.py: {heading}" in str(report)
    assert report.ok, str(report)
    assert report.to_dict()["parallelism"]["kinds"] == heading.split(",")[0].split(" x ")
    assert math.prod(report.to_dict()["parallelism"]["mesh"].values()) == 4


@slow
@needs("transformers>=5.27", "accelerate>=1.16")
@pytest.mark.parametrize(
    ("name", "kinds", "options"),
    [
        ("tensor_parallel", ("TP",), {"fsdp_optional": True}),
        ("sharded_tensor_parallel", ("FSDP2", "TP"), {"world_size": 4}),
        ("experts", ("TP", "EP"), {"fsdp_optional": True}),
        ("accelerate_context", ("FSDP2", "CP"), {"config": CONFIGS / "fsdp2-context.yaml"}),
    ],
)
def test_hugging_faces_parallelisms_pass(name, kinds, options):
    report = check("hugging_face_meshes.py", name, steps=2, **options)

    assert (report.verdict, report.findings) == ("pass", ()), str(report)
    assert (report.parallelism.kinds, report.checks["true-gradient"]) == (kinds, "pass")


@slow
@needs("transformers==5.27.*", "accelerate==1.16.*")
def test_libraries_that_cannot_combine_tensor_parallelism_with_fsdp_are_named():
    options = {"config": CONFIGS / "fsdp2-hybrid.yaml", "world_size": 4}
    with pytest.raises(BadInput, match=r"accelerate 1\.16.* cannot combine .* transformers 5\.27"):
        check("hugging_face_meshes.py", "accelerate_tensor_parallel", **options)
