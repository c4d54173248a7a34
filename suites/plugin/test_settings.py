"""The options and the markers."""

import pytest

from shardcheck import api
from shardcheck.pytest_plugin import settings

NEEDS_GPU = """
    import pytest
    from shardcheck import api

    @pytest.mark.gpu
    def test_it():
        print("device:", api.defaults.device)
"""


def test_the_nearest_marker_wins_over_an_option_for_its_own_tests_only(project):
    project.makepyfile("""
        import pytest
        from shardcheck import api
        from shardcheck.options import Options

        @pytest.mark.shardcheck(world_size=4, steps=2)
        class TestMarked:
            @pytest.mark.shardcheck(steps=1, device="cpu")
            def test_it(self):
                assert api.defaults == Options(4, 1, "gloo", "cpu", 9, True)

        def test_unmarked():
            assert api.defaults == Options(3, 5, "nccl", "cuda", 9, True)
    """)
    before = api.defaults
    flags = ["world-size=3", "steps=5", "backend=nccl", "device=cuda", "timeout=9", "strict"]
    project.runpytest(*(f"--shardcheck-{flag}" for flag in flags)).assert_outcomes(passed=2)
    assert api.defaults is before


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--shardcheck-world-size=0"], "The number of ranks is 0"),
        (["--shardcheck-backend=mpi"], "invalid choice"),
        (["--shardcheck-backend=nccl", "--shardcheck-device=cpu"], "NCCL cannot run on the CPU"),
        (["--shardcheck-html=."], "folder"),
    ],
)
def test_a_bad_option_stops_the_run_before_any_test(project, flags, complaint):
    before = api.defaults
    result = project.runpytest(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert complaint in result.stderr.str()
    assert api.defaults is before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [("ranks=2", "does not take 'ranks'"), ("2", "does not take 2"), ("steps=0", "steps is 0")],
)
def test_a_bad_marker_is_an_error_with_a_fix(project, arguments, complaint):
    project.makepyfile(f"import pytest\n@pytest.mark.shardcheck({arguments})\ndef test_it(): ...")
    result = project.runpytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"*{complaint}*", "Fix: *"])
    result.stdout.no_fnmatch_line("*settings.py*")


@pytest.mark.parametrize(
    ("has_gpu", "flags", "outcome", "words"),
    [
        (False, [], "skipped", "test_it.py:4: needs a GPU, and torch finds none"),
        (False, ["--shardcheck-device=cuda"], "errors", "--shardcheck-device=cuda needs a GPU"),
        (False, ["--shardcheck-backend=nccl"], "errors", "--shardcheck-backend=nccl needs a GPU"),
        (True, [], "passed", "device: cuda"),
        (True, ["--shardcheck-device=cpu"], "skipped", "--shardcheck-device is cpu"),
    ],
)
def test_a_gpu_test_never_passes_without_one(project, monkeypatch, has_gpu, flags, outcome, words):
    monkeypatch.setattr(settings, "_has_gpu", lambda: has_gpu)
    project.makepyfile(test_it=NEEDS_GPU)
    result = project.runpytest("-rA", *flags)
    result.assert_outcomes(**{outcome: 1})
    assert words in result.stdout.str()


@pytest.mark.slow
def test_the_gpus_are_those_that_torch_sees(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not settings._has_gpu.__wrapped__()


def test_a_projects_own_gpu_marker_is_left_alone(project):
    project.makeini("[pytest]\nmarkers = gpu: uses JAX")
    project.makepyfile(NEEDS_GPU)
    result = project.runpytest("-rA")
    result.assert_outcomes(passed=1)
    assert "device: auto" in result.stdout.str()


def test_an_unrelated_run_imports_nothing_heavy_and_prints_nothing(project):
    project.makepyfile("""
        import sys

        def test_it():
            assert "shardcheck.pytest_plugin" in sys.modules
            heavy = "torch numpy transformers rich jinja2 cloudpickle psutil click yaml filelock"
            assert not set(heavy.split()) & set(sys.modules)
    """)
    result = project.runpytest_subprocess("-q")
    result.assert_outcomes(passed=1)
    assert "shardcheck" not in result.stdout.str()
