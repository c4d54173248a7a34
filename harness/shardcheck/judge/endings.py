"""The `completes` check: how a run ended, in plain words."""

import re
import signal
from collections.abc import Iterator

from shardcheck.data.events import Disagreement, Ending, disagreements
from shardcheck.data.trace import Step, Trace
from shardcheck.judge.cause import Symptom
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, ranks_named

# When a rank dies, the others fail for want of it.
_BLAME = ("lost", "died", "raised", "timeout", "bug", "deadlock")
_SHARDING_CODE = re.compile(r"torch[/\\]distributed[/\\](fsdp|tensor)[/\\]")
_SIGNALS = {
    signal.SIGABRT: (
        "was aborted by native code",
        "gloo does that when ranks send different sizes; look at the collectives that it called.",
    ),
    signal.SIGSEGV: (
        "crashed with a segmentation fault",
        "look for a weight that is read after FSDP has freed it, or a faulty native extension.",
    ),
    signal.SIGBUS: (
        "crashed with a bus error, as when /dev/shm or the disk is full",
        "free some space; in a container, raise --shm-size.",
    ),
    signal.SIGKILL: (
        "was killed, most likely for running out of memory",
        "use a smaller model or batch, or fewer ranks.",
    ),
}


def completes(evidence: Evidence) -> Iterator[Symptom]:
    if not is_scripts_own_crash(evidence):
        yield from failures(evidence.fsdp, "completes")


def culprit(trace: Trace) -> tuple[int, Ending] | None:
    """The rank whose end best explains that of the run."""
    blamed = (pair for kind in _BLAME for pair in enumerate(trace.endings) if pair[1].kind == kind)
    return next(blamed, None)


def stand_off(trace: Trace) -> Disagreement | None:
    """Where the ranks made different collective calls, or wait for one that never comes."""
    found = disagreements(trace.ranks) if not trace.finished else []
    is_deadlock = any(ending.kind == "deadlock" for ending in trace.endings)
    if conflict := next((each for each in found if each.is_conflict), None):
        return conflict
    if not (found and is_deadlock):
        return None
    # A rank that is missed in one group may be waiting in another.
    waiting = {rank: call for each in found[::-1] for rank, call in each.calls.items() if call}
    return Disagreement({rank: waiting.get(rank) for rank in range(len(trace.ranks))})


def is_scripts_own_crash(evidence: Evidence) -> bool:
    """A script that fails before any step, and just the same without FSDP."""
    ours, theirs = culprit(evidence.fsdp), culprit(evidence.reference)
    if not (evidence.expected.is_script and ours and theirs) or evidence.fsdp.steps:
        return False
    kinds = [(ending.kind, ending.error.partition(":")[0]) for _, ending in (ours, theirs)]
    files = re.findall(r'^ *File "(.*)", line', ours[1].traceback, re.MULTILINE)
    # The reference keeps FSDP's shell, and with it FSDP's checks of its arguments.
    is_fsdps = bool(files and _SHARDING_CODE.search(files[-1]))
    return kinds[0] == kinds[1] and ours[1].kind in ("raised", "died") and not is_fsdps


def failures(trace: Trace, check: str) -> Iterator[Symptom]:
    if (found := culprit(trace)) is None:
        return
    rank, ending = found
    step = len(trace.of_rank(rank, Step)) + 1
    message, fix = describe(trace, rank, ending)
    yield Symptom(
        check,
        "error",
        message,
        fix,
        step=step,
        rank=rank,
        location=ending.location,
        traceback=ending.traceback or None,
    )


def _waiting(trace: Trace) -> str:
    """A line for each collective that some of its members had not entered."""
    lines = ""
    for found in disagreements(trace.ranks):
        entered = {rank: call for rank, call in found.calls.items() if call}
        call = next(iter(entered.values()))
        if absent := [rank for rank in found.calls if rank not in entered]:
            lines += (
                f"\nThe {call.operation}{at(call.location)} on {ranks_named(entered)} "
                f"waits for {ranks_named(absent)}."
            )
    return lines


def describe(trace: Trace, rank: int, ending: Ending) -> tuple[str, str]:
    """A message and a fix."""
    where = at(ending.location)
    if ending.kind == "deadlock":
        return "The ranks wait for each other", "make every rank call the same collectives."
    if ending.kind == "lost":
        return f"Rank {rank} was lost", "see why its node, or its torchrun agent, stopped."
    if ending.kind == "timeout":
        late = [index for index, other in enumerate(trace.endings) if other.kind == "timeout"]
        return (
            f"The run timed out with {ranks_named(late)} still at work{where}{_waiting(trace)}",
            "raise --timeout if it is only slow; if not, see where it stands.",
        )
    if ending.kind == "died":
        code = ending.exit_code or 0
        how = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
        what, fix = next(
            (words for number, words in _SIGNALS.items() if number == -code),
            (how, "find what ends the process before training is over."),
        )
        return f"Rank {rank} {what}{where}", fix
    kind, _, text = ending.error.partition(": ")
    if kind == "SystemExit":
        return f"Rank {rank} called exit({text}){where}", "see its output for the reason."
    return f"Rank {rank} raised {kind}{where}\n{text.strip()}".rstrip(), "see the traceback."
