"""Check that FSDP trains your model as plain PyTorch would."""

from shardcheck.api import assert_parity, make_plan, predict_memory, verify, verify_script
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
    "make_plan",
    "predict_memory",
    "verify",
    "verify_script",
]
