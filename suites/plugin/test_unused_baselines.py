"""Which file belongs to which test, and which to none."""

import itertools

import pytest

TESTS = """
    import pytest
    from shardcheck import BadInput

    def use(shardcheck_baseline, name=None):
        # The files are empty, so the check ends before anything is launched.
        with pytest.raises(BadInput, match="it is empty"):
            shardcheck_baseline(None, name=name)

    @pytest.mark.parametrize("policy", ["by-size"])
    def test_kept(shardcheck_baseline, policy):
        use(shardcheck_baseline)
        use(shardcheck_baseline, "hybrid")

    class TestClass:
        def test_kept(self, shardcheck_baseline):
            use(shardcheck_baseline)

    def test_skipped():
        pytest.skip()

    def test_failed():
        assert False
"""
USED = ["test_kept[by-size]", "test_kept[by-size]@hybrid", "TestClass.test_kept"]
UNKNOWN = ["test_a/test_skipped", "test_a/test_failed", "test_optional/test_it"]
RENAMED, DROPPED, DELETED = "test_a/test_old", "test_a/test_kept[by-size]@old", "test_gone/test_it"


@pytest.fixture
def project(project):
    project.makepyfile(test_a=TESTS, test_optional="import pytest\npytest.importorskip('absent_')")
    for name in [*(f"test_a/{each}" for each in USED), *UNKNOWN, RENAMED, DROPPED, DELETED]:
        file = project.path / f"__baselines__/{name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    return project


def unused(result):
    lines = itertools.dropwhile(lambda line: "unused shardcheck" not in line, result.outlines)
    files = (line for line in lines if line.startswith("__baselines__/"))
    return {file.removeprefix("__baselines__/").removesuffix(".json") for file in files}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {RENAMED, DROPPED, DELETED}),
        (["-n", "2"], {RENAMED, DROPPED, DELETED}),
        (["-k", "TestClass"], {RENAMED, DELETED}),
        (["test_a.py::TestClass"], {DELETED}),
        (["test_optional.py"], {DELETED}),
    ],
)
def test_a_baseline_is_called_unused_only_on_evidence(project, arguments, expected):
    assert unused(project.runpytest(*arguments)) == expected


def test_running_the_last_failures_again_is_no_evidence(project):
    project.runpytest().assert_outcomes(passed=2, failed=1, skipped=2)
    assert unused(project.runpytest("--lf")) == {DELETED}


def test_unused_baselines_fail_only_a_strict_run_and_are_never_deleted(project):
    assert project.runpytest("-k", "kept", "--shardcheck-update").ret == pytest.ExitCode.OK
    assert (
        project.runpytest("-k", "kept", "--shardcheck-strict").ret == pytest.ExitCode.TESTS_FAILED
    )
    assert (project.path / f"__baselines__/{DELETED}.json").exists()


def test_any_test_name_gives_a_file_of_its_own_inside_the_folder(project):
    project.makepyfile(
        test_a="""
        import pytest
        from shardcheck.pytest_plugin.baselines import baseline_path, unlabelled

        seen = set()

        @pytest.mark.parametrize("x", ["a/b", "a_b", "a@b", "/../../b", "é" * 300, "é" * 301])
        def test_it(request, x):
            path = baseline_path(request.node, name=x)
            assert path.parent == request.path.parent / "__baselines__/test_a"
            assert unlabelled(path) == baseline_path(request.node)
            assert unlabelled(path) not in seen
            seen.add(unlabelled(path))
            path.touch()
        """
    )
    project.runpytest("test_a.py").assert_outcomes(passed=6)
