"""Runs a program with FSDP and without, and judges it. All of this is behind the warm server."""

from dataclasses import dataclass, replace

from shardcheck.compat.versions import untested_versions
from shardcheck.errors import BadInput, InternalError
from shardcheck.judge.endings import culprit
from shardcheck.judge.evidence import Evidence, Expectations, Resumption
from shardcheck.judge.verdict import judge, needs_control
from shardcheck.launch.placement import Placement, on_working_devices
from shardcheck.launch.progress import announce, current_job
from shardcheck.launch.watchdog import run_ranks
from shardcheck.options import DEFAULT_STEPS, Options
from shardcheck.plan.describe import plan_from
from shardcheck.record.facts import Sent
from shardcheck.record.program import Program, Run
from shardcheck.record.scenarios import FirstStep, Restored, UntilSaved, Whole, resume_of
from shardcheck.record.trace import Step, Trace
from shardcheck.report.model import Report
from shardcheck.scenario import Resume, Scenario


def check_scenario(scenario: Scenario, options: Options) -> Report:
    scenario = replace(
        scenario,
        world_size=options.world_size or scenario.world_size,
        steps=options.steps or scenario.steps,
    )
    origin, resume = scenario.origin, resume_of(scenario)
    expected = Expectations(scenario.steps, scenario.unused, is_stock=origin is not None)

    def check(placement: Placement) -> Report:
        bench = _Bench(placement, options, expected)
        evidence = bench.compare(Whole(scenario))
        if evidence.fsdp.finished and scenario.joined:
            joined, apart = FirstStep(scenario, joined=True), FirstStep(scenario, joined=False)
            evidence = replace(evidence, joined=bench.compare_plain("joined batch", joined, apart))
        if evidence.fsdp.finished and resume:
            evidence = replace(evidence, resumption=bench.interrupt(scenario, resume))
        return bench.report(scenario.name or "scenario", Whole(scenario), evidence)

    gpu_ids = origin.gpu_ids if origin else ()
    report = on_working_devices(check, options, scenario.world_size, gpu_ids)
    return origin.added_to(report) if origin else report


def check_program(
    program: Program, options: Options, *, title: str, world_size: int, gpu_ids: tuple[str, ...]
) -> Report:
    """For a loop of the user's own, which must stop itself after `options.steps`."""
    expected = Expectations(options.steps or DEFAULT_STEPS, is_stock=True, is_script=True)

    def check(placement: Placement) -> Report:
        bench = _Bench(replace(placement, nccl_alone=True), options, expected)
        return bench.report(title, program, bench.compare(program))

    return on_working_devices(check, options, world_size, gpu_ids)


@dataclass(frozen=True)
class _Bench:
    placement: Placement
    options: Options
    expected: Expectations

    def compare(self, program: Program) -> Evidence:
        runs = Run(program), Run(program, plain=True, follows=True)
        fsdp, reference = self._run("training with and without FSDP", *runs)
        return Evidence(fsdp, reference, self.expected)

    def compare_plain(self, label: str, first: Program, second: Program) -> Evidence:
        left, right = self._run(
            label, Run(first, plain=True), Run(second, plain=True, follows=True)
        )
        return Evidence(left, right, self.expected)

    def interrupt(self, scenario: Scenario, resume: Resume) -> Resumption:
        cluster = self.placement.cluster
        if cluster and cluster.worker.local_world_size < cluster.worker.world_size:
            raise BadInput(
                "The resume check needs a folder that all ranks share.", "run it on one machine."
            )
        folder = (cluster.scratch if cluster else current_job.scratch) / "checkpoint"
        folder.mkdir(exist_ok=True)
        (saved,) = self._run("saving", Run(UntilSaved(scenario, resume, folder)))
        restoring = Run(Restored(scenario, resume, folder))
        restored = self._run("resuming", restoring)[0] if saved.finished else None
        return Resumption(resume.after or 0, saved, restored)

    def report(self, title: str, program: Program, evidence: Evidence) -> Report:
        placement = self.placement
        blank = Report(
            title,
            placement.backend,
            placement.devices,
            placement.world_size,
            notes=tuple(filter(None, (placement.reason, untested_versions()))),
            strict=self.options.strict,
        )
        report = judge(evidence, blank)
        if needs_control(report):
            control = self.compare_plain(
                "checking that the program is repeatable", program, program
            )
            report = judge(replace(evidence, control=control), blank)
        if not evidence.layout.parameters:
            return report
        sent = evidence.fsdp.of_rank(0, Sent)
        calls = sent[-1].calls if sent else None
        return replace(report, plan=plan_from(evidence.layout, placement.world_size, calls))

    def _run(self, label: str, *runs: Run) -> list[Trace]:
        steps = 0

        def show_step(run: int, rank: int, event: object) -> None:
            nonlocal steps
            if (run, rank) == (0, 0) and isinstance(event, Step):
                steps += 1
                announce(f"{label}: step {steps}")

        announce(label)
        logs = run_ranks(runs, self.placement, self.options.timeout, show_step)
        traces = [Trace(ranks) for ranks in logs]
        for trace in traces:
            # A collective of ours fails by itself when another rank has died.
            if (found := culprit(trace)) and found[1].kind == "bug":
                raise InternalError(found[1].traceback)
        return traces
