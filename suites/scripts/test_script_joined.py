"""`--joined` compares a script's first step with one process on all the ranks' batches."""

import pytest

from fixtures.scripts import FOLDER, check

slow = pytest.mark.slow


def run(name, *args, **options):
    return check("loaders.py", name, *args, steps=2, joined=True, fsdp_optional=True, **options)


@pytest.mark.parametrize(
    "name",
    [
        "positions_restart",
        pytest.param("mean_over_own_tokens", marks=slow),
        pytest.param("activation_before_the_sum", marks=slow),
    ],
)
def test_what_one_process_would_not_do_fails_and_its_fix_passes(name):
    faulty, fixed = run(name), run(name, "--fixed")

    assert (faulty.verdict, faulty.checks["joined-batch"]) == ("fail", "fail"), str(faulty)
    assert len(faulty.findings) == 1
    assert (fixed.verdict, fixed.checks["joined-batch"]) == ("pass", "pass"), str(fixed)


@slow
def test_the_flag_finds_what_nothing_else_does(cli):
    line = "--steps", "2", FOLDER / "loaders.py", "positions_restart"

    assert cli("run", *line).exit_code == 0
    assert cli("run", "--joined", *line).exit_code == 1


@slow
@pytest.mark.parametrize(
    ("name", "ranks"),
    [("dropout_workers_and_accumulation", 3), ("in_bf16", 2), ("tensor_parallel", 2)],
)
def test_a_correct_script_passes(name, ranks):
    report = run(name, world_size=ranks)

    assert (report.verdict, report.checks["joined-batch"]) == ("pass", "pass"), str(report)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("has_no_loader", "do not come from a DataLoader"),
        pytest.param("needs_two_ranks", "fails in one process", marks=slow),
        pytest.param("adds_noise", "draws random numbers", marks=slow),
        pytest.param("accumulates_by_the_ranks", "other samples", marks=slow),
    ],
)
def test_a_step_that_one_process_cannot_take_is_inconclusive(name, reason):
    report = run(name)

    assert (report.verdict, report.checks["joined-batch"]) == ("inconclusive", "skipped")
    assert reason in report.doubts[0]
