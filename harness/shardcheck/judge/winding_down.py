"""What counts of how a script ended after its compared steps. See [Note: Winding down]."""

from dataclasses import replace

from shardcheck.data.events import Ending, disagreements
from shardcheck.data.facts import Unmirrored
from shardcheck.data.progress import Evaluated, RanDry, Saving, Unfinished
from shardcheck.data.trace import Step, Trace
from shardcheck.judge.crashes import excuse, is_about_shards, reference_crashes_alike
from shardcheck.judge.endings import culprit, in_one_line
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at

_OUT_OF_TIME = "The script was still running{} when its time to end was up."


def settled(evidence: Evidence) -> Evidence:
    """The runs count as finished, unless FSDP made the script hang or crash as it wound down."""
    fsdp, reference = evidence.leader, evidence.reference
    if fsdp.has_wound_down and (found := culprit(fsdp)):
        if (reason := _why_not_fsdps_fault(evidence, *found)) is None:
            return evidence
        is_crash = found[1].kind != "timeout"
        fsdp = fsdp.as_finished(Unfinished(reason, found[1].traceback if is_crash else ""))
    elif fsdp.has_wound_down and not fsdp.finished and _ran_out_of_time(reference):
        # The FSDP ranks were waiting for the reference, so the watchdog has blamed none of them.
        fsdp = fsdp.as_finished(Unfinished(_OUT_OF_TIME.format("")))
    if reference.has_wound_down:
        reference = reference.as_finished()
    return replace(evidence, leader=fsdp, reference=reference)


def _ran_out_of_time(run: Trace) -> bool:
    return run.has_wound_down and any(ending.kind == "timeout" for ending in run.endings)


def _why_not_fsdps_fault(evidence: Evidence, rank: int, ending: Ending) -> str | None:
    fsdp, reference = evidence.leader, evidence.reference
    if ending.kind == "timeout" and evidence.divergence:
        return "The script was not run to its end, since the compared steps differ."
    if ending.kind == "timeout":
        return _OUT_OF_TIME.format(at(ending.location))
    if ending.kind == "bug":
        return f"shardcheck could not follow the script to its end: {ending.error}"
    if ending.kind == "lost":
        return None
    how = in_one_line(fsdp, rank, ending)
    if _has_cut_uneven_epochs(fsdp):
        return f"The script fails after epochs of unequal length were cut short. {how}"
    if reason := excuse(evidence):
        return f"After the compared steps: {reason} {how}"
    calls = [call for found in disagreements(fsdp.ranks) for call in found.entered.values()]
    is_hang = ending.kind == "deadlock" or any(d.is_conflict for d in disagreements(fsdp.ranks))
    if is_hang:
        waiting = (found.entered.values() for found in disagreements(reference.ranks))
        places = {call.location for entered in waiting for call in entered}
        if any(call.unit for call in calls) or places.isdisjoint(call.location for call in calls):
            return None
        where = at(calls[0].location) if calls else ""
        return f"The script hangs{where} after the compared steps, also without FSDP."
    if reference_crashes_alike(evidence, ending) and any(fsdp.whole.each(RanDry)):
        return f"The script fails after its loaders were ended early, which may be why. {how}"
    if reference_crashes_alike(evidence, ending):
        return f"The script fails after the compared steps, also without FSDP. {how}"
    if is_about_shards(ending) or _gets_further(reference, fsdp, rank):
        return None
    return f"The script fails after the compared steps, where no reference could follow. {how}"


def _has_cut_uneven_epochs(trace: Trace) -> bool:
    """The script may have relied on their lengths to even the ranks out."""
    by_rank = (trace.whole.of_rank(rank, RanDry) for rank in range(trace.world_size))
    return any(len({fact.batches for fact in cut}) > 1 for cut in zip(*by_rank, strict=False))


def _gets_further(reference: Trace, fsdp: Trace, rank: int) -> bool:
    if reference.whole.first(Unmirrored):
        return False

    def progress(trace: Trace) -> int:
        events = trace.whole.ranks[rank].events
        return sum(isinstance(event, Step | Evaluated | Saving) for event in events)

    return reference.endings[rank].kind == "finished" or progress(reference) > progress(fsdp)
