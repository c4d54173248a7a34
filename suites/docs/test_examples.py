"""The README and the docs are followed literally, and the output that they show is compared.

A comment after a command is in its output. Every line of an output block is printed, in order.
"""

import json
import re
import shlex
import shutil

import pytest
from transformers import LlamaConfig

from fixtures.processes import ROOT
from shardcheck.judge.catalogue import CAUSES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These stand for a script or a model of the reader's own.
PLACEHOLDERS = ("train.py", "package.train", "Qwen/", "HuggingFaceTB/", "recipe.yaml")
GATING = ROOT / "docs" / "gating.md"
# By a part of the command, where only the prose around it gives the exit code.
EXIT_CODES = {
    "--wrap LlamaLayer": 2,
    "static_codegen_pasted.yaml": 2,
    "which_class.py:no_policy": 0,
    "--load meta --limit 40GiB": 1,
    "--eval --limit 80GiB": 1,
}
# The command behind each output block that has no `$` line, by how the block starts.
PRINTED_BY = {
    "FAIL  The optimizer does not hold": "run -n 2 examples/finetune.py",
    "PASS  8 steps match": "run examples/save_and_resume.py",
    "note  accelerate reads": "verify --model llama --config examples/accelerate_fsdp2.yaml",
    "note  The config is for": "verify --model llama --config fixtures/configs/fsdp1-hybrid.yaml",
}
# These two have tests of their own.
PLAN_CHANGED, CLOSING_SUMMARY = "FAIL  The plan differs from policy.json", "====="
# This one is of a program that is not in the repository.
OF_TRANSFORMERS = "FAIL  out/model.safetensors"
# Losses and differences, whose digits depend on the CPU.
MEASURED = re.compile(r"\d\.\de[-+]\d\d|\d\.\d{4,}")
slow = pytest.mark.slow


def blocks(page, language=r"\w*"):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for found, text in fenced if re.fullmatch(language, found)]


def commands(page):
    """Each with its comment, and with the output that follows it if it has a `$` in front."""
    start = r"(?:\$ |ci/venv )?shardcheck "
    command = rf"^({start})(.*?)(?: +# (.*))?\n((?:(?!{start}).*\n)*)"
    found = []
    for block in blocks(page):
        for prompt, words, comment, rest in re.findall(command, block.replace("\\\n", ""), re.M):
            if not any(word in words for word in PLACEHOLDERS):
                found.append((words, comment, rest if prompt.startswith("$") else ""))
    return found


def output_blocks():
    is_output = re.compile(r"(FAIL|WARN|PASS|INCONCLUSIVE|note|Plan|Memory|Error:|=+) ").match
    return [block for page in PAGES for block in blocks(page) if is_output(block.lstrip())]


def output_block(start):
    (block,) = (block for block in output_blocks() if block.startswith(start))
    return block


def implied_exit_code(command, comment, shown):
    for part, exit_code in EXIT_CODES.items():
        if part in command:
            return exit_code
    return 1 if comment in CAUSES or re.search("^FAIL ", shown, re.MULTILINE) else 0


def first_missing(shown, output):
    """The first line of `shown` that is not printed after those before it. `...` is any text."""
    printed = (MEASURED.sub("#", line).rstrip() for line in output.splitlines())
    for line in shown.splitlines():
        if line.strip() in ("", "..."):
            continue
        pattern = ".*".join(map(re.escape, MEASURED.sub("#", line).rstrip().split("...")))
        if not any(re.fullmatch(pattern, candidate) for candidate in printed):
            return line
    return None


def follow(cli, command, comment="", shown=""):
    result = cli(*shlex.split(command))
    output = result.stdout + result.stderr
    context = f"shardcheck {command}\n{output}"
    assert result.exit_code == implied_exit_code(command, comment, shown), context
    assert comment in output, context
    assert first_missing(shown, output) is None, context


@pytest.fixture
def readers_folder(pytester):
    folder = pytester.path
    for name in ("examples", "fixtures"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "policy.py").write_text(blocks(GATING, "python")[0])
    LlamaConfig().save_pretrained(folder / "llama")
    script = (ROOT / "examples" / "accelerate_loop.py").read_text()
    (folder / "train.py").write_text(script.replace("required=True", 'default="llama"'))
    shutil.copy(ROOT / "examples" / "accelerate_fsdp2.yaml", folder / "fsdp.yaml")
    return folder


@slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
def test_the_commands(page, cli, readers_folder):
    for command, comment, shown in commands(page):
        follow(cli, command, comment, shown)
    if page.name == "plan.md":
        written = json.loads((readers_folder / "plan.json").read_text())
        assert written == json.loads(blocks(page, "json")[0])


@slow
@pytest.mark.parametrize("start", PRINTED_BY)
def test_the_output_that_is_shown_without_its_command(start, cli, readers_folder):
    follow(cli, PRINTED_BY[start], shown=output_block(start))


@slow
def test_the_walk_through_of_the_gate(cli, readers_folder):
    ((record, _, _),) = commands(GATING)
    follow(cli, record)
    policy = readers_folder / "policy.py"
    policy.write_text(re.sub(r" +for layer in .*\n.*\n", "", policy.read_text()))
    follow(cli, record.removesuffix(" --update"), shown=output_block(PLAN_CHANGED))


@slow
def test_the_closing_summary_of_pytest(pytester, readers_folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    pytester.makepyfile(
        test_policy="""
        from dataclasses import replace
        from policy import fully_shard, scenario
        from shardcheck import assert_parity, verify

        def without_the_head(model):
            for unit in (*model.model.layers, model.model):
                fully_shard(unit)

        faulty = replace(scenario, wrap=without_the_head)

        def test_head():
            assert_parity(faulty)

        def test_others():
            assert verify(scenario).ok and verify(scenario).ok and not verify(faulty).ok
        """
    )
    flags = "--shardcheck-device=cpu", "--shardcheck-steps=1"
    result = pytester.runpytest_subprocess("test_policy.py", *flags)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert first_missing(output_block(CLOSING_SUMMARY), result.stdout.str()) is None


def test_every_block_of_output_is_compared_by_some_test():
    starts = (*PRINTED_BY, PLAN_CHANGED, CLOSING_SUMMARY, OF_TRANSFORMERS)
    assert sorted(output_blocks()) == sorted(map(output_block, starts))


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        ("4 units\n...\n\nloss 2.7183, off by 9.9e-03", None),
        ("loss ..., off by 1.0e-02", None),
        ("5 units", "5 units"),
        ("4 unit", "4 unit"),
        ("56.6 GiB", "56.6 GiB"),
        ("56.5 GiB\n4 units", "4 units"),
    ],
)
def test_shown_output_may_skip_lines_and_differ_only_in_measured_digits(shown, missing):
    assert first_missing(shown, "4 units\n56.5 GiB\nloss 3.1416, off by 1.0e-02\n") == missing


@slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python(page, pytester, readers_folder):
    (readers_folder / "test_page.py").write_text("\n".join(blocks(page, "python")))
    result = pytester.runpytest_subprocess("test_page.py", "--shardcheck-update")
    assert result.ret in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
