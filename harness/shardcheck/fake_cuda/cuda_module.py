"""What `torch.cuda` answers on a machine that has no GPU.

Only code for which `sees_stand_ins` holds gets these answers. torch and the libraries that bring
kernels still see the real module, because they would go on to call CUDA kernels.
"""

import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.cuda.nccl
import torch.distributed as dist

from shardcheck.patching import returning
from shardcheck.patching.user_only import show_to_users

DEFAULT_GPU = "NVIDIA A100-SXM4-80GB"
_CAPABILITIES = {
    r"V100": (7, 0),
    r"T4": (7, 5),
    r"A10G?|A40|A6000|30\d0": (8, 6),
    r"L4|L40S?|40\d0": (8, 9),
    r"G?H[128]00|H20": (9, 0),
    r"G?B[123]00": (10, 0),
    r"50\d0": (12, 0),
}
"""The compute capability, by a word of the GPU's name. Any other name has the A100's."""

_NO_EFFECT = (
    *("_dump_snapshot", "_record_memory_history", "_set_allocator_settings"),
    *("caching_allocator_enable", "empty_cache", "empty_host_cache", "init", "ipc_collect"),
    *("reset_accumulated_host_memory_stats", "reset_accumulated_memory_stats"),
    *("reset_max_memory_allocated", "reset_max_memory_cached", "reset_peak_host_memory_stats"),
    *("reset_peak_memory_stats", "set_device_idx", "set_device_index"),
    *("set_per_process_memory_fraction", "set_stream", "set_sync_debug_mode", "synchronize"),
)
_ZERO = (
    *("clock_rate", "device_memory_used", "get_sync_debug_mode", "max_memory_allocated"),
    *("max_memory_cached", "max_memory_reserved", "memory_allocated", "memory_cached"),
    *("memory_reserved", "memory_usage", "power_draw", "temperature", "utilization"),
)
_TRUE = (
    *("can_device_access_peer", "is_available", "is_bf16_supported", "is_initialized"),
    "is_tf32_supported",
)
_EMPTY_CONTEXTS = (
    *("StreamContext", "caching_allocator_disabled", "device", "device_index", "device_of"),
    *("stream", "use_mem_pool"),
)
_STATISTICS = (
    *("host_memory_stats", "host_memory_stats_as_nested_dict", "memory_stats"),
    "memory_stats_as_nested_dict",
)
_TENSOR_TYPES = (
    *("BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor"),
    *("HalfTensor", "IntTensor", "LongTensor", "ShortTensor"),
)


def show_gpus(name: str | None, on_use: Callable[[], None]) -> None:
    """Shows one GPU of this name for each rank. `on_use` is called whenever code looks."""
    answers = _devices(name or DEFAULT_GPU) | _memory() | _execution() | _random_numbers()
    cuda = torch.cuda
    for module in (cuda, cuda.memory, cuda.random, cuda.streams, torch.accelerator):
        own = {key: answers[key] for key in answers.keys() & vars(module).keys()}
        show_to_users(module, own, on_use)
    # Unlike `nullcontext`, this also works as a decorator, as `nvtx.range` does.
    quiet = contextlib.contextmanager(lambda *_, **__: iter([None]))
    marks = ("mark", "range_end", "range_pop", "range_push", "range_start")
    show_to_users(cuda.nvtx, {"range": quiet, **dict.fromkeys(marks, returning(None))}, on_use)
    switches = dict.fromkeys(("start", "stop"), returning(None))
    show_to_users(cuda.profiler, {"profile": quiet, **switches}, on_use)
    show_to_users(cuda.nccl, {"version": returning((2, 28, 0))}, on_use)
    show_to_users(torch.version, {"cuda": "12.8"}, on_use)
    show_to_users(torch.backends.cuda, {"is_built": returning(True)}, on_use)
    show_to_users(torch._utils, {"_get_available_device_type": returning("cuda")}, on_use)
    show_to_users(dist, {"is_nccl_available": returning(True)}, on_use)


def current_gpu() -> int:
    """A scenario's file is loaded before there are ranks, and then sees GPU 0."""
    return dist.distributed_c10d.get_rank() if dist.distributed_c10d.is_initialized() else 0


def _count_gpus() -> int:
    return dist.get_world_size() if dist.distributed_c10d.is_initialized() else 1


def _devices(name: str) -> dict[str, Any]:
    known = (each for word, each in _CAPABILITIES.items() if re.search(rf"\b({word})\b", name))
    major, minor = next(known, (8, 0))
    properties = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        total_memory=psutil.virtual_memory().total,
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        L2_cache_size=40 << 20,
        is_integrated=0,
        gcnArchName=name,
        uuid="00000000-0000-0000-0000-000000000000",
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
    )
    current = ("current_device", "current_device_idx", "current_device_index")
    return {
        **dict.fromkeys(_TRUE, returning(True)),
        **dict.fromkeys(current, current_gpu),
        **{kind: getattr(torch, kind) for kind in _TENSOR_TYPES},
        "current_accelerator": returning(torch.device("cuda")),
        "device_count": _count_gpus,
        "get_arch_list": returning([f"sm_{major}{minor}"]),
        "get_device_capability": returning((major, minor)),
        "get_device_name": returning(name),
        "get_device_properties": returning(properties),
    }


def _memory() -> dict[str, Any]:
    total = psutil.virtual_memory().total
    return {
        **dict.fromkeys(_ZERO, returning(0)),
        **dict.fromkeys(_STATISTICS, lambda *_, **__: defaultdict(int)),
        **dict.fromkeys(("get_memory_info", "mem_get_info"), returning((total, total))),
        **dict.fromkeys(("list_gpu_processes", "memory_summary"), returning("")),
        "_snapshot": lambda *_, **__: {"segments": [], "device_traces": []},
        "get_allocator_backend": returning("native"),
        "get_per_process_memory_fraction": returning(1.0),
        "memory_snapshot": lambda *_, **__: [],
    }


def _execution() -> dict[str, Any]:
    calls = ("cudaHostRegister", "cudaHostUnregister", "cudaProfilerStart", "cudaProfilerStop")
    return {
        **dict.fromkeys(_NO_EFFECT, returning(None)),
        **dict.fromkeys(_EMPTY_CONTEXTS, returning(contextlib.nullcontext())),
        **dict.fromkeys(("current_stream", "default_stream"), returning(_Stream())),
        "Event": _Event,
        "Stream": _Stream,
        "check_error": returning(None),
        "cudart": returning(SimpleNamespace(**dict.fromkeys(calls, returning(0)))),
        "is_current_stream_capturing": returning(False),
        "make_graphed_callables": lambda callables, *_, **__: callables,
    }


def _random_numbers() -> dict[str, Any]:
    """Dropout draws from the CPU's generator here, so that is the RNG state to save and restore."""
    return {
        "default_generators": defaultdict(lambda: torch.default_generator),
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state_all": lambda new_states: torch.set_rng_state(next(iter(new_states))),
    }


class _Stream(contextlib.nullcontext[None]):
    """Stands in for `torch.cuda.Stream`. The CPU works in order, so nothing needs waiting for."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        super().__init__()

    synchronize = wait_event = wait_stream = returning(None)
    query = returning(True)
    cuda_stream = priority = 0

    def record_event(self, event: "_Event | None" = None) -> "_Event":
        event = event or _Event()
        event.record()
        return event


class _Event:
    """Stands in for `torch.cuda.Event`, and measures wall time."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self.record()

    synchronize = wait = returning(None)
    query = returning(True)

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event.seconds - self.seconds) * 1000
