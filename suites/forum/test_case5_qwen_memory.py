"""Forum case 5, tiny. `suites/memory` has it at full size."""

import pytest
import torch

from fixtures.forum import qwen_memory as case
from shardcheck import assert_parity, verify

slow = pytest.mark.slow


@pytest.mark.parametrize("wrap", [case.fsdp1, pytest.param(case.fsdp2, marks=slow)])
def test_from_pretrained_leaves_checkpointing_inactive(wrap):
    report = verify(case.loaded(train=False, wrap=wrap), steps=2)
    (finding,) = report.findings
    assert (report.verdict, finding.cause) == ("fail", "checkpointing-inactive")
    assert "model.train()" in finding.fix
    assert report.checks["loss-curve"] == "pass"


@slow
@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [
        (case.fsdp1, torch.bfloat16),
        pytest.param(case.fsdp1, None, marks=slow),
        pytest.param(case.fsdp2, torch.bfloat16, marks=slow),
        pytest.param(case.fsdp2, None, marks=slow),
    ],
)
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=slow)])
def test_train_mode_is_the_fix(wrap, dtype, ranks):
    report = assert_parity(
        case.loaded(train=True, wrap=wrap, dtype=dtype), world_size=ranks, steps=3
    )
    assert not report.findings
    assert report.exact or ranks == 3
