"""Code that was written for GPUs gets a verdict on a CPU, and a stand-in never gets the blame."""

import textwrap

import pytest

from fixtures.scripts import FOLDER, check, set_ups
from fixtures.sharding import Kit
from shardcheck import verify, verify_script

slow = pytest.mark.slow
NOTES = {
    "flex_attention": "flex_attention ran as plain torch",
    "missing_gpu_libraries": "Kernels of flash_attn ran as plain torch",
    "sync_batch_norm": "SyncBatchNorm ran as plain torch",
}


@pytest.mark.parametrize(
    "name", set_ups("gpu_code.py", {"all_of_torch_cuda", "freezes_between_forward_and_backward"})
)
def test_it_passes(name):
    report = check("gpu_code.py", name, steps=3, device="cpu", gpu_name="NVIDIA H100 PCIe")

    assert report.ok, f"{report}\n{report.output}"
    assert report.steps == 3
    assert NOTES.get(name, "") in " ".join(report.notes)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Checks a script that can import `toy`, and the packages that a test has installed."""
    packages = tmp_path / "site-packages"
    packages.mkdir()
    monkeypatch.syspath_prepend(packages)

    def run(source, **installed):
        for name, text in installed.items():
            (packages / f"{name}.py").write_text(textwrap.dedent(text))
        (tmp_path / "toy.py").write_text((FOLDER / "toy.py").read_text())
        preamble = "import torch\nfrom toy import *\nstart()\n"
        (tmp_path / "train.py").write_text(preamble + textwrap.dedent(source))
        return verify_script(tmp_path / "train.py", steps=3, device="cpu")

    return run


FRAMEWORK = """
    import torch
    from torch.distributed.tensor import DTensor

    class Descent(torch.optim.Optimizer):
        def __init__(self, parameters, normalises):
            torch.cuda.reset_peak_memory_stats()
            super().__init__(parameters, {})
            self.normalises = normalises

        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                assert isinstance(each.grad, DTensor) and each.is_cuda
                momentum = self.state[each].setdefault("momentum", torch.zeros_like(each))
                update = momentum.to_local().lerp_(each.grad.to_local(), 0.5)
                each.to_local().sub_(0.1 * update / (update.norm() if self.normalises else 1))
"""


@pytest.mark.parametrize("normalises", [False, True])
def test_an_installed_optimizer_sees_dtensors_and_a_norm_of_a_shard_is_caught(script, normalises):
    source = f"""
        from framework import Descent
        train(model := fsdp2(Model()), Descent(model.parameters(), {normalises}))
    """
    report = script(source, framework=FRAMEWORK)

    assert report.verdict == ("fail" if normalises else "pass"), str(report)
    assert report.checks["updates-match"] == report.verdict


@slow
def test_a_fault_is_still_caught_in_a_thread(script):
    report = script("""
        import threading
        optimizer = adamw(model := Model())
        threading.Thread(target=train, args=(fsdp2(model), optimizer)).start()
    """)

    assert report.causes == ["stale-optimizer"], str(report)


@slow
def test_a_crash_in_the_training_thread_is_no_early_end(script):
    report = script("""
        import threading
        model = fsdp2(Model())
        threading.Thread(target=lambda: train(model, before_step=lambda i: 1 / (1 - i))).start()
    """)

    assert report.checks["completes"] == "fail", str(report)
    assert "ZeroDivisionError" in report.findings[0].traceback


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("torch.cuda.CUDAGraph().capture_begin()", "GPU"),
        pytest.param("import xformers.ops as x; x.swiglu(torch.ones(1))", "real GPU", marks=slow),
        pytest.param("assert 'B200' in torch.cuda.get_device_name(), 'GPU'", "stands", marks=slow),
    ],
)
def test_what_needs_a_gpu_is_inconclusive_at_any_step(script, line, reason):
    report = script(f"""
        def before_step(step):
            if step == 1:
                {line}
        train(fsdp2(Model()), before_step=before_step)
    """)

    assert report.verdict == "inconclusive", str(report)
    assert reason in report.doubts[0]
    assert "without FSDP" not in report.doubts[0]
    assert "in before_step" in report.traceback
    assert report.traceback.splitlines()[-1].strip() in str(report)


@slow
def test_a_missing_name_is_the_scripts_fault_even_if_it_is_gpu(script):
    report = script("train(fsdp2(Model()), before_step=lambda step: step and step.gpu)")

    assert report.checks["completes"] == "fail", str(report)


@slow
def test_a_loss_of_nan_does_not_pass_the_loss_curve(script):
    report = script("train(fsdp2(Model()), loss_of=lambda *args: loss_of(*args) + torch.nan)")

    assert report.checks["loss-curve"] == "skipped", str(report)
    assert "what backward() got" in str(report)


@slow
def test_a_rate_that_is_too_low_for_bf16_is_caught_during_its_warm_up(script):
    report = script("""
        optimizer = adamw(model := fsdp2(Model().bfloat16()), lr=2e-5)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=1000)
        train(model, optimizer, before_step=lambda step: step and schedule.step())
    """)

    assert report.causes == ["low-precision-weights"], str(report)


@slow
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("open('missing')", "also without FSDP"),
        ("import numpy.lib as lib; lib.NumpyVersion('x')", "also when FSDP shards nothing"),
    ],
)
def test_a_crash_is_said_to_happen_without_fsdp_only_if_fsdp_has_no_part(script, line, reason):
    report = script(f"fsdp2(Model())\n{line}")

    assert reason in report.doubts[0], str(report)


def test_a_scenario_may_use_cuda():
    def wrap(model):
        import torch

        device = torch.device("cuda", torch.cuda.current_device())
        assert device.type == "cuda"
        torch.distributed.new_group(backend="nccl")
        return Kit().scenario().wrap(model.to(device).cuda())

    report = verify(Kit().scenario(wrap=wrap, steps=2), device="cpu")

    assert report.ok, str(report)
    assert "mapped to the CPU" in " ".join(report.notes)


@slow
def test_a_scenarios_file_may_import_gpu_code(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "policy.py").write_text(
        "import flash_attn, torch\nfrom fixtures.sharding import Kit\n"
        "assert torch.cuda.get_device_capability() == (7, 5)\nscenario = Kit().scenario(steps=2)\n"
    )
    done = cli("verify", f"{tmp_path}/policy.py:scenario", "--gpu-name", "Tesla T4")

    assert done.exit_code == 0, done.stdout + done.stderr


@slow
def test_an_installed_flash_attn_gets_plain_kernels(script, tmp_path):
    package = tmp_path / "site-packages" / "flash_attn"
    package.mkdir()
    (package / "__init__.py").write_text("from .flash_attn_interface import flash_attn_func")
    (package / "flash_attn_interface.py").write_text("def flash_attn_func(): raise OSError")
    report = script("""
        from flash_attn import flash_attn_func
        flash_attn_func(*torch.ones(3, 1, 2, 1, 4))
        train(fsdp2(Model()))
    """)

    assert report.ok, str(report)
    assert "Kernels of flash_attn ran as plain torch." in report.notes


@slow
def test_a_library_that_cannot_be_imported_is_no_bug_of_ours(cli, tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "peft"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise RuntimeError('operator nms does not exist')")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("XDG_FOR_A_NEW_SERVER", "1")
    done = cli("verify", "--model", "llama", "--lora")

    assert done.exit_code == 2, done.stderr
    assert "peft is installed, but cannot be imported: operator nms" in done.stderr
    assert "Traceback" not in done.stderr
