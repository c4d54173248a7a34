"""Why a run did not finish: which rank is to blame, and how to say so in plain words."""

import signal
from collections.abc import Iterator

from shardcheck.data.events import Ending, Transfer, disagreements, unanswered
from shardcheck.data.trace import Trace
from shardcheck.judge.cause import CheckName, Symptom
from shardcheck.judge.phrases import at, ranks_named

# The kinds of ending, from the likeliest root cause to the likeliest side effect. When one rank
# dies, for example, the others raise or hang in their next collective.
_BLAME_ORDER = ("lost", "died", "raised", "timeout", "bug", "deadlock")
_MOST_LINES = 6
_SIGNALS: dict[int, str] = {
    signal.SIGABRT: "was aborted by native code, as gloo does when ranks send different sizes",
    signal.SIGSEGV: "crashed with a segmentation fault",
    signal.SIGBUS: "crashed with a bus error, as when /dev/shm or the disk is full",
    signal.SIGKILL: "was killed, most likely for running out of memory",
}


def culprit(trace: Trace) -> tuple[int, Ending] | None:
    """The rank whose ending best explains why the run did not finish, and that ending."""
    blamed = [(rank, end) for rank, end in enumerate(trace.endings) if end.kind in _BLAME_ORDER]
    return min(blamed, key=lambda pair: _BLAME_ORDER.index(pair[1].kind), default=None)


def failures(trace: Trace, check: CheckName) -> Iterator[Symptom]:
    """A symptom of `check`, if a rank is to blame for how the run ended."""
    if (found := culprit(trace)) is None:
        return
    rank, ending = found
    yield Symptom(
        check,
        describe(trace, rank, ending),
        step=trace.step_in_progress(rank),
        rank=rank,
        location=ending.location,
        traceback=ending.traceback or None,
    )


def _waiting(trace: Trace) -> str:
    """A line for each collective, send and recv that another rank had not joined."""
    lines = ""
    for found in disagreements(trace.ranks):
        call = next(iter(found.entered.values()))
        if absent := [rank for rank in found.calls if rank not in found.entered]:
            lines += (
                f"\nThe {call.operation}{at(call.location)} on {ranks_named(found.entered)} "
                f"waits for {ranks_named(absent)}."
            )
    for rank in range(trace.world_size):
        if awaited := unanswered(trace.ranks, rank):
            transfer = awaited.transfer
            lines += (
                f"\nThe {transfer.operation}{at(transfer.location)} on rank {rank} "
                f"waits for {peer_named(transfer)}."
            )
    return lines


def peer_named(transfer: Transfer) -> str:
    return "any rank" if transfer.peer is None else f"rank {transfer.peer}"


def in_one_line(trace: Trace, rank: int, ending: Ending) -> str:
    return ": ".join(describe(trace, rank, ending).splitlines()[:2])


def describe(trace: Trace, rank: int, ending: Ending) -> str:
    where = at(ending.location)
    if ending.kind == "deadlock":
        return "The ranks wait for each other"
    if ending.kind == "lost":
        return f"Rank {rank} was lost\nIts node, or its torchrun agent, has stopped."
    if ending.kind == "timeout":
        late = [index for index, other in enumerate(trace.endings) if other.kind == "timeout"]
        return (
            f"The run timed out with {ranks_named(late)} still at work{where}{_waiting(trace)}\n"
            "If it is only slow, raise --timeout."
        )
    if ending.kind == "died":
        code = ending.exit_code or 0
        how = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
        return f"Rank {rank} {_SIGNALS.get(-code, how)}{where}"
    kind, _, text = ending.error.partition(": ")
    if kind == "SystemExit":
        return f"Rank {rank} called exit({text}){where}"
    lines = text.strip().splitlines()[:_MOST_LINES]  # The traceback has them all.
    return "\n".join([f"Rank {rank} raised {kind}{where}", *lines])
