"""Forum case 5: why Qwen2.5-7B runs out of memory at 16k tokens."""

import json
from dataclasses import replace

import pytest
import torch

from fixtures.forum.qwen_at_full_size import SHAPE, as_posted, fixed
from shardcheck import predict_memory

GIB = 2**30
POSTED = {"seq_len": 16_384, "forward_only": True, "limit": "80GiB"}

slow = pytest.mark.slow


def about(gib):
    """The figures are those of torch's own memory trackers, on `FakeTensorMode`."""
    return pytest.approx(gib * GIB, rel=0.1)


@slow
def test_as_posted_it_is_over_the_limit_since_checkpointing_is_inactive():
    report = predict_memory(as_posted, **POSTED)
    assert (report.checks["memory"], report.causes) == ("fail", ["checkpointing-inactive"])
    assert report.memory.peak_bytes == about(126.2)
    assert "model.train()" in report.findings[0].fix
    assert "The whole fp32 model, 28.4 GiB, is loaded on each GPU" in " ".join(report.notes)
    [remedy] = (each for each in report.memory.remedies if each.fits)
    assert (remedy.name, remedy.running_bytes) == ("train-mode", about(14.0))


def test_it_fits_in_train_mode():
    report = predict_memory(fixed, **POSTED)
    assert (report.checks["memory"], report.findings) == ("pass", ())
    assert report.memory.peak_bytes == about(14.0)
    assert report.memory.peak.module == "lm_head"
    assert report.memory.peak.parts["logits"] == 16_384 * 152_064 * 2


@slow
def test_without_gradients_nothing_is_kept_and_eval_mode_is_no_fault():
    def shard(model):
        torch.set_grad_enabled(False)
        return as_posted.wrap(model)

    report = predict_memory(replace(as_posted, wrap=shard), **POSTED)
    assert report.findings == ()
    assert report.memory.peak_bytes == about(10.9)


@slow
@pytest.mark.parametrize(
    ("flags", "gib", "exit_code"),
    [
        (["--seq-len=16384", "--eval"], 126.6, 1),
        (["--seq-len=16384"], 14.4, 0),
        (["--seq-len=32768"], 23.3, 0),
    ],
)
def test_the_command_line_gives_the_figures_for_fsdp2(cli, tmp_path, flags, gib, exit_code):
    result = cli(
        *("memory", "--model", SHAPE, "-n", 8, "--precision", "bf16", "--checkpointing"),
        *("--forward-only", "--limit", "80GiB", "--json", tmp_path / "report.json", *flags),
    )
    assert result.exit_code == exit_code
    assert json.loads((tmp_path / "report.json").read_text())["memory"]["peak_bytes"] == about(gib)
