"""Sees every send and recv, and which of them a rank waits for.

A pipeline leaves many of them open while it computes, so starting one says nothing of a hang.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.data.events import Awaited, Transfer
from shardcheck.launch.groups import has_finished
from shardcheck.parallel.parameters import dtype_name
from shardcheck.patching import Function, override_kernel, patch
from shardcheck.patching.user_code import current_user_line

_OPERATORS = ("send", "recv_", "recv_any_source_")
_POLL_SECONDS = 0.2


class TransferWatcher:
    """Patches torch when constructed, and then emits each `Transfer` and `Awaited`.

    Ranks stop at their first forward after the last checked step, which a later stage never gets
    to: it first waits for a stage that has stopped. `is_past_the_end` says whether this rank has
    taken that step, and `stop` ends it.
    """

    def __init__(
        self,
        emit: Callable[[object], None],
        is_past_the_end: Callable[[], bool],
        stop: Callable[[], None],
    ) -> None:
        self._emit, self._is_past_the_end, self._stop = emit, is_past_the_end, stop
        self._counts: Counter[object] = Counter()
        self._open: dict[dist.Work, Awaited] = {}
        for name in _OPERATORS:
            operator = getattr(torch.ops.c10d, name)
            kernel = functools.partial(self._start, operator.default)
            override_kernel(operator, "BackendSelect", kernel, with_keyset=True)
        patch(dist.Work, "wait", self._wait)

    def _start(self, op: Any, keys: Any, tensors: Any, group: Any, *rest: int) -> Any:
        transfer = _describe(op, tensors[0], dist.ProcessGroup.unbox(group), *rest)
        awaited = Awaited(transfer, self._counts[transfer.channel])
        self._counts[transfer.channel] += 1
        self._emit(transfer)
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        work = op.redispatch(keys & below, tensors, group, *rest)
        if tensors[0].is_cpu:
            self._open[dist.Work.unbox(work)] = awaited
        else:
            self._emit(awaited)  # On a GPU it is the stream that waits, and Python goes on.
        return work

    def _wait(self, original: Function, work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
        awaited = self._open.pop(work, None)
        # A wait with a time limit ends by itself, and one in the background holds nothing up.
        is_main = threading.current_thread() is threading.main_thread()
        if awaited is None or args or kwargs or not is_main:
            return original(work, *args, **kwargs)
        peer = awaited.transfer.peer
        if peer is None or not self._is_past_the_end():
            self._emit(awaited)
            return original(work)
        waiting = futures.ThreadPoolExecutor(1).submit(original, work)
        is_alone = False
        while not futures.wait([waiting], _POLL_SECONDS).done:
            if is_alone:  # What the peer sent before it finished has had time to arrive.
                self._stop()
            is_alone = has_finished(peer)
        return waiting.result()


def _describe(op: Any, tensor: torch.Tensor, group: dist.ProcessGroup, *rest: int) -> Transfer:
    """`rest` has the peer's rank within the group, unless any will do, and the tag."""
    members = dist.get_process_group_ranks(group)
    if len(rest) > 1 and not 0 <= rest[0] < len(members):
        raise ValueError(f"A process group of {len(members)} ranks has no rank {rest[0]}.")
    return Transfer(
        operation="send" if op is torch.ops.c10d.send.default else "recv",
        group=group.group_name,
        peer=members[rest[0]] if len(rest) > 1 else None,
        tag=rest[-1] if tensor.is_cpu else 0,  # NCCL ignores tags.
        numel=tensor.numel(),
        dtype=str(dtype_name(tensor.dtype)),
        nbytes=tensor.nbytes,
        location=current_user_line(),
    )
