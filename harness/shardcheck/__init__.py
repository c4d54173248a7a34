"""Check that FSDP trains your model as plain PyTorch would."""

from shardcheck.api import (
    assert_parity,
    find_fit,
    make_plan,
    predict_memory,
    script_target,
    verify,
    verify_script,
)
from shardcheck.data.finding import Finding
from shardcheck.errors import BadInput
from shardcheck.launch.device import device
from shardcheck.report.model import Report
from shardcheck.scenario import Loop, Resume, Scenario

__all__ = [
    "BadInput",
    "Finding",
    "Loop",
    "Report",
    "Resume",
    "Scenario",
    "assert_parity",
    "device",
    "find_fit",
    "make_plan",
    "predict_memory",
    "script_target",
    "verify",
    "verify_script",
]
