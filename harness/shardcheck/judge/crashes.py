"""Whether a crash is FSDP's fault, or that of a stand-in of ours, or the script's own."""

import re

from shardcheck.data.events import Ending
from shardcheck.data.facts import PretendGpu, Shrunk
from shardcheck.data.trace import Trace
from shardcheck.judge.endings import culprit
from shardcheck.judge.evidence import Evidence

_FRAME = re.compile(r'^ *File "(.*)", line \d+(?:, in (.*))?', re.MULTILINE)
_SHARDING_CODE = re.compile(r"torch/distributed/(fsdp|tensor)/")
_SHARD_TYPES = re.compile(r"DTensor|ShardedTensor|FlatParameter")
_GPU_CODE = re.compile(r"/torch/cuda/|-packages/(triton|flash_attn|apex|xformers)/")
_LACKS_GPU = re.compile(
    r"^NeedsGpu|not compiled with CUDA|(NVIDIA|CUDA) driver|No CUDA GPUs"
    r"|from the '(CPU|CUDA)' backend|dummy base class|libcuda|torch\._C' has no attribute '_cuda"
)
_SPEAKS_OF_DEVICES = re.compile(
    r"(?<![\w/])(cuda|nvidia|nccl|gpus?|triton)\b|(implemented|supported) (for|on) ('|CPU)"
    r"|gloo does not support|with gloo",
    re.IGNORECASE,
)
_ERRORS_OF_NAME = ("AttributeError", "KeyError", "NameError", "UnboundLocalError")
_ERRORS_OF_SIZE = ("AssertionError", "IndexError", "KeyError", "RuntimeError", "ValueError")


def excuse(evidence: Evidence) -> str | None:
    """Why the crash of the FSDP run says nothing of FSDP, as the start of a doubt.

    None if the run did not crash, or if its crash is a failure.
    """
    if (found := culprit(evidence.fsdp)) is None or found[1].kind not in ("raised", "died"):
        return None
    crash = found[1]
    frames = _FRAME.findall(crash.traceback)
    innermost = frames[-1][0] if frames else ""
    on_cpu = evidence.fsdp.first(PretendGpu) is not None
    if needs_a_gpu(evidence.fsdp, crash):
        return "The program needs a real GPU, and a CPU stands in for one. Check it on a GPU."
    # The reference still calls FSDP's entry points, so FSDP rejects a bad argument in both runs.
    if _SHARDING_CODE.search(innermost) or not reference_crashes_alike(evidence, crash):
        return None
    # A name that the user's code lacks may be `gpu`, and says nothing of the machine.
    is_typo = crash.error.startswith(_ERRORS_OF_NAME) and "-packages/" not in innermost
    if on_cpu and not is_typo and _SPEAKS_OF_DEVICES.search(crash.error):
        return "The program fails on the CPU that stands in for a GPU, and may work on a real one."
    # So does a library's own code for FSDP, such as accelerate's choice of the units.
    for_fsdp = [_is_a_librarys_fsdp_code(*frame) for frame in frames]
    if for_fsdp and for_fsdp[-1]:
        return None
    if evidence.fsdp.first(Shrunk) and crash.error.startswith(_ERRORS_OF_SIZE):
        return (
            "The script fails with the tiny model of --shrink, sharded or not. A hard-coded size "
            "or a real checkpoint does not fit that model, so the real job may work."
        )
    if not evidence.expected.is_script or evidence.fsdp.steps:
        return None
    # The reference still casts as FSDP does, and libraries take their paths for FSDP in it.
    in_library = evidence.wrapped_at is not None and "-packages/" in innermost
    if in_library or any(for_fsdp) or evidence.layout.units or "fsdp" in crash.error.lower():
        return "The script fails before its first step, also when FSDP shards nothing."
    return "The script fails before its first step, also without FSDP."


def needs_a_gpu(run: Trace, crash: Ending) -> bool:
    in_gpu_code = any(_GPU_CODE.search(file) for file, _ in _FRAME.findall(crash.traceback)[-1:])
    return bool(run.first(PretendGpu) and (in_gpu_code or _LACKS_GPU.search(crash.error)))


def reference_crashes_alike(evidence: Evidence, crash: Ending) -> bool:
    """Whether it ends in the same way at the same line of the user's, on any rank."""
    kind = crash.error.partition(":")[0]
    return any(
        (other.kind, other.error.partition(":")[0], other.location, other.exit_code)
        == (crash.kind, kind, crash.location, crash.exit_code)
        for other in evidence.reference.endings
    )


def is_about_shards(crash: Ending) -> bool:
    """Whether it was raised in FSDP's or DTensor's code, or complains of one of their tensors."""
    innermost = [file for file, _ in _FRAME.findall(crash.traceback)[-1:]]
    return any(map(_SHARDING_CODE.search, innermost)) or bool(_SHARD_TYPES.search(crash.error))


def _is_a_librarys_fsdp_code(file: str, function: str) -> bool:
    _, is_installed, module = file.rpartition("-packages/")
    return bool(is_installed) and "fsdp" in f"{module} {function}".lower()
