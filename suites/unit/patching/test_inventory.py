"""Every patch goes through the helper, and finds its target in the installed libraries."""

import ast
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import shardcheck
from fixtures.configs import CONFIGS
from fixtures.jobs import call_in_job
from fixtures.models import Decoder
from fixtures.sharding import Kit
from fixtures.versions import FSDP2_IN_ACCELERATE, has
from shardcheck import BadInput, make_plan, patching, script_target, verify, verify_script

SOURCE = Path(shardcheck.__file__).parent
HELPERS = {"override", "override_everywhere", "override_kernel", "patch", "patch_everywhere"}
HELPERS |= {"override_builtin", "patched", "show_to_users", "temporarily"}

SCRIPT = """\
import importlib.util, json
import torch
from shardcheck import integrations, patching

for hook in (integrations.hooks.in_script, integrations.hooks.on_fake_cuda):
    for module, _ in hook._patchers:
        if importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)
import accelerate.utils.fsdp_utils, torch.distributed.checkpoint, torch.nn.attention.flex_attention
import torch.distributed.pipelining, torch.distributed.tensor.experimental
type("Model", (torch.nn.Module,), {"__init__": lambda self: None})()
print("\\n" + json.dumps([(each.file, each.line) for each in patching.APPLIED]))
"""


def calls():
    for file in SOURCE.rglob("*.py"):
        if file.parent.name != "patching":
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Call):
                    yield file, node, ast.unparse(node.func)


def applied():
    from shardcheck.patching import APPLIED

    return [(each.file, each.line) for each in APPLIED]


def the_rarer_patches():
    """Those of GPUs, of remedies and of configs."""
    from types import SimpleNamespace

    from shardcheck.engine.launchers import _given
    from shardcheck.fake_cuda.devices import wrap_gpu_indices
    from shardcheck.hf import pretrained
    from shardcheck.hf.config.reading import read_config
    from shardcheck.hf.config.training import accept_split_model, wrap_exactly
    from shardcheck.launch import on_gpu
    from shardcheck.launch.placement import Placement
    from shardcheck.oracles.joined.first_step import RankOfMany
    from shardcheck.oracles.tape.updates import act_as_one_rank
    from shardcheck.oracles.trail.calls import CallProbe
    from shardcheck.oracles.trail.uses import UseWatch
    from shardcheck.oracles.twin.watch import TwinWatch
    from shardcheck.parallel.fsdp_on_cpu import _reduce_scatter_as_asked
    from shardcheck.plan.fsdp_overrides import add_units, compute_in
    from shardcheck.programs.compiling import Compilation, hide_from_dynamo
    from shardcheck.programs.magnified import Magnified
    from shardcheck.programs.script.config import _note_trainer_overrides
    from shardcheck.programs.script.early_variables import _Watcher
    from shardcheck.programs.script.processes import note_spawned_children
    from shardcheck.record.recorder import Recorder

    _note_trainer_overrides(read_config(CONFIGS / "fsdp2.yaml"), print)
    if has(FSDP2_IN_ACCELERATE):
        wrap_exactly((), SimpleNamespace(fsdp_version=2, auto_wrap_policy=None))
    if has("accelerate>=1.10"):
        accept_split_model(SimpleNamespace())
    _reduce_scatter_as_asked()
    pretrained.weigh_before_loading(print)
    add_units(())
    TwinWatch(print)
    RankOfMany(None, Path(os.devnull))
    Compilation(SimpleNamespace(placement=Placement("gloo", 1)), "auto")
    hide_from_dynamo(Recorder.__new__(Recorder))
    watcher = _Watcher(SimpleNamespace(index=0, placement=Placement("gloo", 1)), print)
    watcher._await_import("HF_HOME")
    _given("torchrun", [])
    compute_in(torch.bfloat16)
    wrap_gpu_indices(1, ranks=2)
    note_spawned_children(print)
    on_gpu.use_math_attention()
    on_gpu.gather_tensors_one_by_one("CUDA")
    act_as_one_rank()
    CallProbe(print, None)
    UseWatch(SimpleNamespace(is_in_own_code=True))
    Magnified(SimpleNamespace(run=print)).run(None)
    return applied()


def test_every_patch_finds_its_target(tmp_path):
    class Clipping(torch.optim.SGD):
        def step(self):
            super().step()

    def loss(model, batch):
        import accelerate.utils.fsdp_utils  # noqa: F401

        (tmp_path / f"{os.getpid()}.json").write_text(json.dumps(applied()))
        return Kit().scenario().loss(model, batch)

    optimizer = lambda model: Clipping(model.parameters(), lr=0.1)  # noqa: E731
    scenario = Kit().scenario(model=Decoder, loss=loss, optimizer=optimizer, steps=2)
    assert verify(scenario, device="cpu").ok
    assert make_plan(scenario).ok
    (tmp_path / "train.py").write_text(SCRIPT)
    config = CONFIGS / "trainer.json"
    report = verify_script(tmp_path / "train.py", config=config, shrink=True, device="cpu")

    sites = call_in_job(the_rarer_patches) + json.loads(report.output.splitlines()[-1])
    (tmp_path / "dry.py").write_text(f"import peft, huggingface_hub._snapshot_download\n{SCRIPT}")
    sites += json.loads(make_plan(script_target(tmp_path / "dry.py")).output.splitlines()[-1])
    for file in tmp_path.glob("*.json"):
        sites += json.loads(file.read_text())
    reached = {(Path(file), line) for file, line in sites}
    missed = []
    for file, call, name in calls():
        is_absent = file.parent.name == "integrations" and not find_spec(file.stem)
        if "fsdp2_load_full_state_dict" in ast.unparse(call):
            is_absent = not has("accelerate>=1.6,<1.16")
        elif "fsdp2_" in ast.unparse(call):
            is_absent = not has(FSDP2_IN_ACCELERATE)
        elif "_prepare_tp" in ast.unparse(call):
            is_absent = not has("accelerate>=1.10")
        elif "_attn_implementation" in ast.unparse(call):
            is_absent = ("_autoset" in ast.unparse(call)) != has("transformers<4.54")
        # These need diffusers or end the rank, so their own tests apply them.
        is_absent |= file.name in ("diffusion.py", "look_ahead.py")
        is_absent |= "(replacements)" in ast.unparse(call) and not find_spec("flash_attn")
        lines = {(file, line) for line in range(call.lineno, call.end_lineno + 1)}
        if name in HELPERS and not is_absent and reached.isdisjoint(lines):
            missed.append(f"{file}:{call.lineno}")
    assert missed == []


def test_nothing_is_patched_past_the_helper():
    # These set attributes of the user's objects and of our own, not of a library.
    allowed = {
        "architecture.py",
        "accountant.py",
        "fsdp_overrides.py",
        "kernels.py",
        "pretrained.py",
        "session_report.py",
    }
    for file, _, name in calls():
        assert not name.startswith("mock.patch") or name == "mock.patch.dict", file
        assert name != "torch.library.Library", file
        assert name != "setattr" or file.name in allowed, file


@pytest.mark.parametrize("helper", ["patch", "override", "patch_everywhere", "temporarily"])
def test_a_target_that_is_gone_is_bad_input(helper):
    with pytest.raises(BadInput, match=r"has changed: torch\.optim\._renamed is gone"):
        getattr(patching, helper)(torch.optim, "_renamed", print)


def test_the_caller_is_found_past_any_number_of_wrappers():
    def asking(original):
        return patching.caller(sys._getframe()).f_code.co_name

    function = patching.around(print, asking)
    for _ in range(3):
        assert function() == "test_the_caller_is_found_past_any_number_of_wrappers"
        function = patching.around(function, lambda original: original())


@pytest.mark.parametrize("command", ["verify", "plan", "memory"])
@pytest.mark.parametrize(
    "gone",
    ["torch.distributed.fsdp._init_utils._warn_cpu_init", "torch._C._current_graph_task_id"],
    ids=["patched", "called"],
)
def test_a_private_api_that_has_moved_exits_2(cli, tmp_path, command, gone):
    (tmp_path / "policy.py").write_text(
        f"import torch\nfrom fixtures.sharding import Kit\ndel {gone}\n"
        "scenario = Kit().scenario()\n"
    )
    done = cli(command, f"{tmp_path}/policy.py:scenario", "--device=cpu")
    assert (done.exit_code, "private API" in done.stderr) == (2, True), done.stderr
