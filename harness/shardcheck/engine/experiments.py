"""The experiments of a check. Each launches ranks, and adds their traces to the evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from shardcheck.data.configuration import Change
from shardcheck.data.events import RankLog
from shardcheck.data.facts import Note, StepCollectives, Unmirrored
from shardcheck.data.forward import TensorParallel
from shardcheck.data.gradients import NotTaped, Replayed, Taped
from shardcheck.data.parallelism import Parallelism, combined
from shardcheck.data.progress import OwnWork, Phase
from shardcheck.data.trace import Start, Trace
from shardcheck.engine.announcing import Announcer
from shardcheck.engine.compiling import with_compilation
from shardcheck.engine.fix_trials import with_checked_fixes
from shardcheck.errors import BadInput, InternalError, last_line_of
from shardcheck.judge.causes.gradients import may_clip_by_hand
from shardcheck.judge.endings import culprit, describe
from shardcheck.judge.evaluation import wrong_evaluation_at
from shardcheck.judge.evidence import Evidence, Expectations, Resumption, Trail
from shardcheck.judge.origin.findings import step_to_retrace
from shardcheck.judge.scope import with_next_model
from shardcheck.judge.true_gradient import overall_factor
from shardcheck.judge.verdict import judge, needs_control
from shardcheck.judge.winding_down import settled
from shardcheck.launch.placement import Placement, on_working_devices
from shardcheck.launch.protocol import announce, current_job
from shardcheck.launch.rank import RankTask
from shardcheck.launch.watchdog import run_ranks
from shardcheck.options import Options
from shardcheck.oracles.tape import taper
from shardcheck.patching.versions import untested_versions
from shardcheck.plan.describe import plan_from
from shardcheck.programs.magnified import Magnified
from shardcheck.programs.program import Program, Run
from shardcheck.programs.replay import ReplayTapes
from shardcheck.programs.retraced import Retraced
from shardcheck.programs.scenario.program import (
    FirstStep,
    Restored,
    ScenarioProgram,
    UntilSaved,
    resume_of,
)
from shardcheck.programs.twin import TwinRun
from shardcheck.report.model import Report
from shardcheck.scenario import Resume, Scenario

Experiment = Callable[["Runner", Evidence], Evidence]
"""It returns the evidence unchanged if it has nothing to add."""


def check_scenario(scenario: Scenario, options: Options) -> Report:
    scenario = replace(
        scenario,
        world_size=options.world_size or scenario.world_size,
        steps=options.steps or scenario.steps,
    )
    origin = scenario.origin
    extras: list[Experiment] = []
    if scenario.joined:
        extras.append(partial(_joined_batch, scenario))
    if resume := resume_of(scenario):
        extras.append(partial(_resume, scenario, resume))
    expected = Expectations(
        scenario.steps,
        scenario.unused,
        is_third_party=origin is not None,
        fsdp_optional=options.fsdp_optional,
    )
    check = Check(scenario.name or "scenario", ScenarioProgram(scenario), options, expected, extras)
    gpu_ids = origin.gpu_ids if origin else ()
    report = on_working_devices(check.run, options, scenario.world_size, gpu_ids)
    return origin.added_to(report) if origin else report


@dataclass(frozen=True)
class Check:
    """A program, and its experiments. The first is always FSDP beside the reference."""

    title: str
    program: Program
    options: Options
    expected: Expectations
    extras: Sequence[Experiment] = ()
    whole_program: Program | None = None
    """`program` without its stop, for the runs that are to reach a script's end."""
    change: Change | None = None
    """Set if this check only tries a fix."""
    ignores_plain_evaluation: bool = False
    """Set once some ranks alone have called a model, which the reference cannot follow."""

    @property
    def taped_steps(self) -> int:
        """A scenario is checked again and again, so where it has a reference its tape is short."""
        return taper.STEPS if self.expected.is_script else 2

    def reaching(self, model: int, step: int) -> Program:
        """The shorter of the two programs that gets to this step of this model."""
        is_late = model or step > self.expected.steps
        return self.whole_program if is_late and self.whole_program else self.program

    def run(self, placement: Placement) -> Report:
        placement = replace(
            placement, nccl_alone=self.expected.is_script, gpu_name=self.options.gpu_name
        )
        runner = Runner(self, placement)
        program = self.whole_program or self.program
        leader = Run(program, taped_steps=0 if runner.why_no_tape else self.taped_steps)
        runs = runner.side_by_side(Phase.STEPS, leader, program)
        if not self.ignores_plain_evaluation and _is_stuck_at_a_model(runs):
            report = replace(self, ignores_plain_evaluation=True).run(placement)
            return report.with_notes("A model without FSDP that only evaluates was not compared.")
        first = (_replay, _on_one_rank, _provoke, *self.extras, _twin, _train_mode)
        evidence, report = _judged(runner, runs.of_model(0), first)
        for index in range(1, runs.fsdp.models):
            if not report.has_errors:
                report = with_next_model(
                    report, _judged(runner, runs.of_model(index), [_replay])[1]
                )
        if self.change:
            return report
        own_seconds = sum(each.seconds for each in evidence.fsdp.of_rank(0, OwnWork))
        report = replace(report, sources=tuple(current_job.sources), own_seconds=own_seconds)
        report = with_checked_fixes(
            report, evidence, lambda change: replace(self, change=change).run(placement)
        )
        if self.options.compile:
            eager = replace(self, options=replace(self.options, compile=None))
            report = with_compilation(report, evidence, partial(eager.run, placement))
        if not evidence.layout.parameters:
            return report
        sent = evidence.fsdp.of_rank(0, StepCollectives)
        calls = sent[-1].calls if sent else None
        recomputed = evidence.fsdp.checkpointing.checkpointed
        plan = plan_from(evidence.layout, placement.world_size, calls, checkpointed=recomputed)
        report = replace(report, plan=plan)
        return report.with_parallelism(combined(evidence.fsdp.each(Parallelism)))


def _is_stuck_at_a_model(runs: Evidence) -> bool:
    """The reference's ranks compare a new model together, so each must have called it."""
    starts = {len(runs.fsdp.of_rank(rank, Start)) for rank in range(runs.fsdp.world_size)}
    has_stopped = not runs.reference.finished and runs.reference.first(Unmirrored) is None
    return len(starts) > 1 and runs.fsdp.finished and has_stopped


def _judged(
    runner: "Runner", evidence: Evidence, experiments: Sequence[Experiment]
) -> tuple[Evidence, Report]:
    for experiment in experiments:
        evidence = experiment(runner, evidence)
    evidence, report = _explained(runner, evidence)
    # Later steps earn no pass, but a fault that has shown in one of them is not kept back.
    if not report.has_errors and (late := evidence.late_divergence):
        longer = _explained(runner, evidence.through(late.step))[1]
        report = longer if longer.has_errors else report
    return evidence, report


def _explained(runner: "Runner", evidence: Evidence) -> tuple[Evidence, Report]:
    """Judges the evidence, with the further runs that its findings call for."""
    report = judge(evidence, runner.blank_report)
    if runner.check.change:  # Only the verdict counts.
        return evidence, report
    if needs_control(report):
        evidence = _control(runner, evidence)
        report = judge(evidence, runner.blank_report)
    if not runner.check.options.compile and (step := step_to_retrace(evidence, report.findings)):
        evidence = _retrace(runner, evidence, step)
        report = judge(evidence, runner.blank_report)
    return evidence, report


def _replay(runner: "Runner", evidence: Evidence) -> Evidence:
    """What is the true gradient of the taped steps?"""
    return evidence.with_replay(runner.replay(evidence.fsdp))


def _on_one_rank(runner: "Runner", evidence: Evidence) -> Evidence:
    """Is a factor of the loss the number of ranks, or a weight that merely equals it?"""
    factor, placement = overall_factor(evidence), runner.placement
    if not (factor and factor.may_be_ranks) or evidence.is_model_parallel or placement.cluster:
        return evidence
    alone = replace(runner, placement=replace(placement, world_size=1, gpus=placement.gpus[:1]))
    try:
        (trace,) = alone.launch("trying one rank", Run(runner.check.program, taped_steps=1))
    except BadInput:  # The script sets its own number of ranks.
        return evidence
    return replace(evidence, on_one_rank=alone.replay(trace).first(Replayed))


def _provoke(runner: "Runner", evidence: Evidence) -> Evidence:
    """Do the ranks clip alike, once their gradients are large enough for a clip to bite?"""
    if not may_clip_by_hand(evidence):
        return evidence
    run = Run(Magnified(runner.check.program), taped_steps=1)
    (trace,) = runner.launch("trying large gradients", run)
    absent = Trace([RankLog([Unmirrored("it was not run")])])
    provoked = Evidence(trace, absent, evidence.expected, replay=runner.replay(trace))
    return replace(evidence, provoked=provoked)


def _joined_batch(scenario: Scenario, runner: "Runner", evidence: Evidence) -> Evidence:
    """Does one process, on all the ranks' batches, get the gradient that the ranks get?"""
    if not evidence.fsdp.finished:
        return evidence
    joined, apart = FirstStep(scenario, joined=True), FirstStep(scenario, joined=False)
    return replace(
        evidence, joined=runner.side_by_side("joined batch", Run(joined, plain=True), apart)
    )


def _resume(scenario: Scenario, resume: Resume, runner: "Runner", evidence: Evidence) -> Evidence:
    """Does a run that is saved, and restored into fresh ranks, go on as the unbroken one did?"""
    if not evidence.fsdp.finished:
        return evidence
    cluster = runner.placement.cluster
    runner.require_one_machine()
    folder = (cluster.scratch if cluster else current_job.scratch) / "checkpoint"
    folder.mkdir(exist_ok=True)
    (saved,) = runner.launch("saving", Run(UntilSaved(scenario, resume, folder)))
    restored = None
    if saved.finished:
        (restored,) = runner.launch("resuming", Run(Restored(scenario, resume, folder)))
    return replace(evidence, resumption=Resumption(resume.after or 0, saved, restored))


def _twin(runner: "Runner", evidence: Evidence) -> Evidence:
    """Does a tensor-parallel model compute the function of the unsharded one?"""
    fsdp = evidence.fsdp
    has_shards = any("TP" in each.kinds for each in fsdp.each(Parallelism))
    has_shards |= fsdp.first(TensorParallel) is not None
    if not (fsdp.steps and has_shards):
        return evidence
    (trace,) = runner.launch("comparing with the unsharded model", TwinRun(runner.check.program))
    return replace(evidence, twin=trace)


def _train_mode(runner: "Runner", evidence: Evidence) -> Evidence:
    """Would `model.train()` make the modules that ask for checkpointing get it?"""
    if not evidence.fsdp.checkpointing.suspects:
        return evidence
    (trace,) = runner.launch("trying train mode", Run(runner.check.program, in_train_mode=True))
    return replace(evidence, in_train_mode=trace)


def _control(runner: "Runner", evidence: Evidence) -> Evidence:
    """Is a difference that has no known cause there between two runs without FSDP too?"""
    steps = len(evidence.fsdp.steps)
    program = runner.check.reaching(evidence.model, max(steps, wrong_evaluation_at(evidence) or 0))
    label = "checking that the program is repeatable"
    control = runner.side_by_side(label, Run(program, plain=True), program)
    return replace(evidence, control=control.of_model(evidence.model).through(steps))


def _retrace(runner: "Runner", evidence: Evidence, step: int) -> Evidence:
    """Which value is the first to go wrong?"""
    # What the program does after an update counts as part of that step.
    program = Retraced(runner.check.reaching(evidence.model, step + 1), evidence.model, step)
    try:
        runs = runner.side_by_side("finding the first wrong value", Run(program), program)
    except InternalError as error:  # The failure stands without its origin.
        note = Note(f"The search for the first wrong value failed: {last_line_of(error)}")
        evidence.fsdp.whole.ranks[0].events.append(note)
        return evidence
    return replace(evidence, trail=Trail(runs.of_model(evidence.model), step))


@dataclass(frozen=True)
class Runner:
    """Launches the ranks of one check, on the devices that were chosen for it."""

    check: Check
    placement: Placement

    @property
    def blank_report(self) -> Report:
        """It says what was run and where, and nothing of the result."""
        placement, check = self.placement, self.check
        report = Report(check.title, placement.backend, placement.devices, placement.world_size)
        notes = filter(None, (placement.reason, untested_versions()))
        return replace(report, strict=check.options.strict).with_notes(*notes)

    @property
    def why_no_tape(self) -> str | None:
        if self.check.options.compile:
            return "it does not see inside compiled code"
        if self.placement.local_ranks < self.placement.world_size:
            return "it needs all ranks on one machine"
        return None

    def require_one_machine(self) -> None:
        if self.placement.local_ranks < self.placement.world_size:
            raise BadInput(
                "The resume check needs a folder that all ranks share.", "run it on one machine."
            )

    def replay(self, trace: Trace) -> Trace:
        """Replays the steps that every rank has taped."""
        files: dict[int, list[str]] = {}
        for taped in trace.each(Taped):
            files.setdefault(taped.step, []).append(taped.file)
        files = {step: each for step, each in files.items() if len(each) == trace.world_size}
        if not files:
            reason = self.why_no_tape
            return Trace([RankLog([NotTaped(reason)] if reason else [])])
        placement, processes = self.placement, 1
        if not placement.cluster:
            # A process of its own pays off for two steps.
            if not (placement.gpus or any(each.has_optimizers for each in trace.each(Taped))):
                processes = max(1, len(files) // 2)
            gpus = placement.gpus[:1]
            placement = replace(placement, backend="gloo", world_size=processes, gpus=gpus)
        task = ReplayTapes(files, processes)
        (replay,) = replace(self, placement=placement).launch("replaying the tape", task)
        if found := culprit(replay):
            how = describe(replay, *found).partition("\n")[0].removeprefix(f"Rank {found[0]} ")
            replay.ranks[0].events.append(NotTaped(f"its replay failed ({how})"))
        return replay

    def side_by_side(self, label: str, leader: Run, reference: Program) -> Evidence:
        first, second = self.launch(label, leader, Run(reference, plain=True))
        return settled(Evidence(first, second, self.check.expected))

    def _as_asked(self, run: Run) -> Run:
        check, backend = self.check, self.check.options.compile
        return replace(
            run,
            compile=backend if isinstance(backend, str) and not run.plain else None,
            change=check.change,
            ignores_plain_evaluation=check.ignores_plain_evaluation,
        )

    def launch(self, label: str, *runs: RankTask) -> list[Trace]:
        label = "trying a fix" if self.check.change else label
        on_event = Announcer(label, self.check.expected.steps).note
        runs = tuple(self._as_asked(run) if isinstance(run, Run) else run for run in runs)
        logs = run_ranks(runs, self.placement, self.check.options.timeout, on_event)
        announce(Phase.JUDGING)
        traces = [Trace(ranks) for ranks in logs]
        for trace in traces:
            # A collective of ours fails by itself when another rank has died.
            if (found := culprit(trace)) and found[1].kind == "bug" and not trace.has_wound_down:
                raise InternalError(found[1].traceback)
        return traces
