"""The experiment behind `run --joined`."""

from dataclasses import replace

from shardcheck.data.joined import JoinedCompared, NotJoined
from shardcheck.data.trace import Trace
from shardcheck.engine.experiments import Runner
from shardcheck.errors import BadInput
from shardcheck.judge.endings import culprit, in_one_line
from shardcheck.judge.evidence import Evidence
from shardcheck.launch.protocol import current_job
from shardcheck.programs.script.joined import JoinedRun
from shardcheck.programs.script.program import ScriptProgram


def in_one_process(program: ScriptProgram, runner: Runner, evidence: Evidence) -> Evidence:
    """Does one process, on all the ranks' batches, get the gradient that the ranks get?"""
    if not evidence.fsdp.finished:
        return evidence
    return replace(evidence, one_process=_compare(replace(program, steps=1), runner))


def _compare(program: ScriptProgram, runner: Runner) -> JoinedCompared | NotJoined:
    placement = runner.placement
    if placement.cluster:
        return NotJoined("a check under torchrun cannot start a single process")
    files = tuple(current_job.scratch / f"first-step-{n}" for n in range(placement.world_size))
    run = JoinedRun(program, files=files)
    (ranks,) = runner.launch("recording one step", run)
    if failure := _failure(ranks, "the ranks"):
        return failure
    if not all(file.stat().st_size for file in files):
        return NotJoined("not every rank steps an optimizer after backward")
    alone = replace(runner, placement=replace(placement, world_size=1, gpus=placement.gpus[:1]))
    try:
        (trace,) = alone.launch("running as one process", replace(run, is_one_process=True))
    except BadInput as error:
        return NotJoined(f"the script does not run as one process ({error.cause.rstrip('.')})")
    found = trace.first(JoinedCompared) or _failure(trace, "one process")
    return found or NotJoined("one process takes no optimizer step")


def _failure(trace: Trace, who: str) -> NotJoined | None:
    if (reason := trace.first(NotJoined)) or not (found := culprit(trace)):
        return reason
    return NotJoined(f"the script fails in {who} ({in_one_line(trace, *found)})")
