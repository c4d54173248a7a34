"""Answers `shardcheck fit`. This runs behind the warm server.

Each set-up is written as an accelerate YAML, and read back as `--config` would read it. So what
is simulated and verified is the very file that the user gets.
"""

import functools
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from shardcheck.data.finding import Finding
from shardcheck.data.fit import Choice, Fit, Option
from shardcheck.data.memory import SHARDED_PARTS, Remedy
from shardcheck.data.quantities import counted, format_bytes
from shardcheck.engine.experiments import check_scenario
from shardcheck.engine.targets import ModelTarget
from shardcheck.errors import BadInput
from shardcheck.hf.config.formats import ACCELERATE
from shardcheck.hf.config.scenario import with_config
from shardcheck.hf.policy import require_choices
from shardcheck.integrations.accelerate import why_no_tensor_parallel
from shardcheck.judge.causes.static import OVER_LIMIT
from shardcheck.launch.protocol import announce, current_job
from shardcheck.options import Options, Workload
from shardcheck.parallel import wrapping
from shardcheck.plan.dry_run import dry_run
from shardcheck.plan.fit import space
from shardcheck.plan.fit.search import Search
from shardcheck.plan.fit.space import Cluster
from shardcheck.plan.fit.writing import as_code, as_config
from shardcheck.plan.planner import report_of, setup_for
from shardcheck.plan.prediction import require_known_shapes
from shardcheck.plan.rank import MAX_FAKE_RANKS, DryRun, DryRunFailure, DryRunSetup
from shardcheck.report import summary
from shardcheck.report.model import Report
from shardcheck.scenario import Scenario

_CHECK = "fit"
_TIGHT = 0.9
"""Above this share of the limit, the report warns of what the prediction does not count."""
_SHORTEST = 128
"""The fewest tokens to which a remedy cuts a sequence."""
_BF16 = "compute in bf16 (--precision bf16)"
_IN_THE_FILE = ("config", "fsdp", "wrap", "min_params", "tp", "cp")


@dataclass(frozen=True)
class Question:
    target: ModelTarget
    workload: Workload
    cluster: Cluster
    options: Options


@dataclass
class _Trials:
    """The dry runs and the checks that have been made for one question."""

    question: Question
    runs: dict[Choice, DryRun] = field(default_factory=dict)
    checks: dict[Choice, Report] = field(default_factory=dict)

    @functools.cached_property
    def model(self) -> Scenario:
        """The tiny model and its batches, with nothing of what a config says."""
        target, options = self.question.target, self.question.options
        if target.tp is not None or target.cp is not None:
            target.load(options)  # It refuses a size that the model or the ranks do not allow.
        precision = target.precision if target.precision == "fp32" else None
        bare = replace(target, fsdp=None, wrap=(), tp=None, cp=None, precision=precision)
        return bare.load(options)

    def config(self, choice: Choice) -> str:
        return as_config(choice, self.question.cluster, self.question.target.precision)

    def scenario(self, choice: Choice) -> Scenario:
        path = Path(tempfile.mkdtemp(dir=current_job.scratch), "fit.yaml")
        path.write_text(self.config(choice))
        return replace(with_config(self.model, path), name=self.model.name)

    def setup(self, choice: Choice) -> DryRunSetup:
        options = replace(self.question.options, world_size=None)
        setup = setup_for(self.scenario(choice), options, self.question.workload)
        return replace(setup, label=f"{choice.units}, {choice}")

    def simulate(self, choice: Choice) -> DryRun:
        if choice not in self.runs:
            try:
                setup = self.setup(choice)
            except BadInput as error:  # The installed accelerate has no such set-up.
                return DryRun(failure=DryRunFailure(error.cause))
            self.runs[choice] = dry_run(setup)
            require_known_shapes(setup, self.runs[choice])
        return self.runs[choice]

    def failure(self, choice: Choice) -> str | None:
        announce(f"{choice.units}, {choice}: verifying it on a tiny model")
        options = replace(self.question.options, world_size=None)
        tell, current_job.tell = current_job.tell, lambda step: None
        try:
            report = self.checks[choice] = check_scenario(self.scenario(choice), options)
        finally:
            current_job.tell = tell
        if report.ok:
            return None
        cause = next((each.cause for each in summary.errors_first(report.findings)), None)
        return summary.headline(report) + (f" ({cause})" if cause else "")


def fit_report(
    target: ModelTarget,
    options: Options,
    workload: Workload,
    limit: int,
    gpus_per_node: int | None,
    may_offload: bool,
) -> Report:
    assert options.world_size is not None
    require_choices(target.fsdp, target.precision, (), None)
    cluster = Cluster.of(options.world_size, gpus_per_node, target.tp or 1, target.cp or 1)
    trials = _Trials(Question(target, workload, cluster, options))
    units, searches = _unit_classes(trials), []
    for version in _versions(target):
        choices = list(space.choices(cluster, version, units, may_offload))
        searches.append(search := Search(trials, cluster, limit, choices))
        search.run()
        if not search.broken:  # Only a fault of accelerate's FSDP2 is a reason to try FSDP1.
            break
    fit = Fit(limit, sum(len(each.choices) for each in searches), _merged(searches))
    if fit.chosen:
        return _with_answer(trials, fit, fit.chosen, searches)
    if any(each.outcome == "fails" for each in fit.options) or not fit.options:
        return _with_nothing_that_passes(trials, fit, searches[0])
    return _with_nothing_that_fits(trials, fit, searches)


def _unit_classes(trials: _Trials) -> list[space.Classes]:
    assert trials.model.origin is not None
    with torch.device("meta"):
        full, tiny = trials.model.origin.full_size(None, None).model(), trials.model.model()
    if named := wrapping.class_names(trials.question.target.wrap):
        wrapping.require_classes(named, full, tiny)
        return [named]
    return space.unit_classes(full)


def _versions(target: ModelTarget) -> list[int]:
    if target.fsdp or target.tp or target.cp:
        return [target.fsdp or 2]
    return [2, 1] if ACCELERATE.knows("version") else [1]


def _merged(searches: list[Search]) -> tuple[Option, ...]:
    """The options of the search that did best, with those of the others that failed."""

    def merit(search: Search) -> float:
        return search.chosen.cost.seconds if search.chosen else torch.inf

    best = min(searches, key=merit)
    others = (each for search in searches if search is not best for each in search.tried)
    options = [*(each for each in others if each.outcome == "fails"), *best.shown()]
    return tuple(sorted(options, key=lambda each: each.cost.seconds))


def _report_on(trials: _Trials, choice: Choice, fit: Fit) -> Report:
    """The plan and the memory of one set-up."""
    run = trials.simulate(choice)
    report = report_of(trials.setup(choice), run, trials.question.options, with_memory=True)
    plan = report.plan and replace(report.plan, candidates=())
    memory = run.memory and replace(run.memory, limit_bytes=fit.limit_bytes)
    return replace(report, title=trials.model.name, plan=plan, memory=memory, fit=fit)


def _with_answer(trials: _Trials, fit: Fit, chosen: Option, searches: list[Search]) -> Report:
    question, choice = trials.question, chosen.choice
    layout, check = trials.runs[choice].layout, trials.checks[choice]
    assert layout is not None
    heading = f"# From `shardcheck fit`. The script decides the rest: {_job_flags(question)}\n"
    fit = replace(
        fit,
        config=" ".join(heading.splitlines()) + "\n" + trials.config(choice),
        code=as_code(choice, question.cluster, question.target.precision, layout),
        verified=f"On a tiny model and {counted(check.world_size, 'rank')}, "
        f"{summary.good_news(check)}",
    )
    report = _report_on(trials, choice, fit)
    left_out = [note for note in check.notes if note.startswith("Not exercised")]
    advice = (*_reasons(chosen, searches), *_advice(report, chosen, question))
    return replace(
        report,
        checks={**report.checks, **check.checks, _CHECK: "pass"},
        findings=tuple(dict.fromkeys((*report.findings, *check.findings, *_warnings(question)))),
        notes=tuple(dict.fromkeys((*advice, *report.notes, *left_out))),
    )


def _warnings(question: Question) -> Iterator[Finding]:
    if question.cluster.tp > 1 and (reason := why_no_tensor_parallel()):
        message = f"The installed libraries cannot train with this file\n{reason}."
        fix = "train with versions of the two that fit, or with the calls of `fully_shard`."
        yield Finding(_CHECK, "warning", message, fix)


def _reasons(chosen: Option, searches: list[Search]) -> Iterator[str]:
    """For a choice that is a last resort."""
    choice, search = chosen.choice, searches[0]
    if choice.version != search.choices[0].version:
        reason = next(iter(search.broken.values())).rstrip(".")
        yield f"It is FSDP1, because accelerate's FSDP2 does not work for this model: {reason}."
    if choice.offload:
        search = next(each for each in searches if each.chosen is chosen)
        on_gpu = replace(choice, offload=False, reshard=True, replicas=1)
        if factor := search.least_divisor(
            replace(on_gpu, shards=search.cluster.fsdp_ranks), SHARDED_PARTS
        ):
            yield f"About {search.cluster.ranks * factor} ranks would need no offloading."


def _advice(report: Report, chosen: Option, question: Question) -> Iterator[str]:
    assert report.memory is not None
    limit = report.memory.limit_bytes or 0
    if chosen.peak_bytes > _TIGHT * limit:
        room = format_bytes(limit - chosen.peak_bytes)
        yield (
            f"That leaves {room} for what is not counted, which often takes a few GiB. If the "
            "limit is the size of the GPU, give a lower one, or take a runner-up."
        )
    if chosen.choice.offload:
        host = format_bytes(report.memory.host_bytes * question.cluster.per_node)
        yield f"Offloading needs at least {host} of each node's own memory; see --no-offload."
    if chosen.choice.checkpointing and chosen.choice.version == 2:
        yield (
            "Load the model with use_cache=False. If the script adds dropout, as LoRA's, check it "
            "with `shardcheck run`: accelerate's checkpointing may recompute with other masks."
        )
    if question.target.precision is None:
        yield "No mixed precision was asked for. For bf16 with fp32 weights, add --precision bf16."
    yield f"To confirm the file: shardcheck memory --config FILE {_job_flags(question)}"


def _job_flags(question: Question) -> str:
    """The flags for what no accelerate config can say."""
    values = {**vars(question.target), **vars(question.workload), "load": None}
    if values["precision"] != "fp32":
        del values["precision"]
    words: list[str] = []
    for name, value in values.items():
        if value and name not in _IN_THE_FILE:
            text = ",".join(value) if isinstance(value, list | tuple) else str(value)
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return shlex.join(words)


def _with_nothing_that_passes(trials: _Trials, fit: Fit, search: Search) -> Report:
    failing = next((each.choice for each in fit.options if each.choice in trials.checks), None)
    if failing is None:  # No set-up could even be simulated, and the report says where one stops.
        choice = next((each.choice for each in fit.options if each.failure), None)
        report = _report_on(trials, choice or next(iter(search.broken)), fit)
        fix = "try other units with --wrap. `shardcheck verify --model` looks for the cause."
        findings = tuple(
            replace(each, fix=fix) if each.traceback else each for each in report.findings
        )
        return replace(report, findings=findings).with_skipped(_CHECK)
    check, report = trials.checks[failing], _report_on(trials, failing, fit)
    report = replace(report, checks={**report.checks, **check.checks}, findings=check.findings)
    message = "No set-up that fits passes on a tiny model\nThe other findings are the cheapest's."
    if not check.findings or check.verdict == "inconclusive":
        return replace(report, doubts=check.doubts).with_skipped(_CHECK)
    fix = "mend those, or try other units with --wrap."
    return report.with_check(_CHECK, [Finding(_CHECK, "error", message, fix)])


def _with_nothing_that_fits(trials: _Trials, fit: Fit, searches: list[Search]) -> Report:
    search, limit = searches[0], fit.limit_bytes
    leanest = min(search.tried, key=lambda each: each.peak_bytes)
    report = _report_on(trials, leanest.choice, fit)
    if report.memory is None:
        return report.with_skipped(_CHECK)
    peak = report.memory.needed_bytes
    exact = replace(leanest, peak_bytes=peak, is_simulated=True)
    cheaper = [each for each in fit.options if each.cost.seconds < leanest.cost.seconds]
    remedies = tuple(_remedies(trials.question, search, leanest.choice))
    memory = replace(report.memory, remedies=remedies)
    report = replace(report, memory=memory, fit=replace(fit, options=(*cheaper, exact)))
    fixes = [f"{each.change}, for {each.outcome}" for each in remedies if each.fits]
    fixes.append(f"allow {format_bytes(peak)} on each GPU")
    message = (
        f"None of {counted(fit.considered, 'set-up')} fits in {format_bytes(limit)}\n"
        f"The leanest takes {format_bytes(peak)} per rank: {leanest.choice}."
    )
    finding = Finding(_CHECK, "error", message, f"{'; or '.join(fixes)}.", OVER_LIMIT.id)
    return report.with_check(_CHECK, [finding])


def _remedies(question: Question, search: Search, leanest: Choice) -> Iterator[Remedy]:
    """Simulates the leanest set-up with each change that `fit` does not make unasked.

    If none is enough alone, it adds each of the others to bf16.
    """
    any_fits, in_bf16 = False, None
    for name, text, changed in _other_questions(question, search, leanest):
        choice = replace(leanest, replicas=1, shards=changed.cluster.fsdp_ranks)
        trials = _Trials(changed)
        try:
            memory = trials.model and trials.simulate(choice).memory
        except BadInput:  # It does not apply to this model.
            continue
        if memory:
            peak = memory.needed_bytes
            any_fits |= peak <= search.limit
            in_bf16 = trials if name == "bf16" else in_bf16
            yield Remedy(name, text, peak, memory.running.total, peak <= search.limit)
    if in_bf16 and not any_fits:
        for each in _remedies(in_bf16.question, replace(search, trials=in_bf16), leanest):
            yield replace(each, name=f"bf16 + {each.name}", change=f"{_BF16} + {each.change}")


def _other_questions(
    question: Question, search: Search, leanest: Choice
) -> Iterator[tuple[str, str, Question]]:
    target, workload, cluster = question.target, question.workload, question.cluster

    layout = search.trials.simulate(leanest).layout
    assert layout is not None
    if any(layout.computes_in_fp32(unit) for unit in layout.units):
        changed = replace(question, target=replace(target, precision="bf16"))
        yield "bf16", _BF16, changed
    factor = search.least_divisor(leanest, SHARDED_PARTS)
    if factor and cluster.ranks * factor <= MAX_FAKE_RANKS:
        ranks = cluster.ranks * factor
        options = replace(question.options, world_size=ranks)
        changed = replace(question, cluster=replace(cluster, ranks=ranks), options=options)
        yield "more-ranks", f"use {ranks} ranks", changed
    if (factor := search.least_divisor(leanest, ("activations", "logits"))) is None:
        return
    size, length = workload.batch_size or 1, workload.seq_len or 0
    smaller = replace(workload, batch_size=max(1, size // factor))
    if size < factor:
        smaller = replace(smaller, seq_len=length * size // factor or None)
    if size >= factor or (smaller.seq_len or 0) >= _SHORTEST:
        tokens = f" x {smaller.seq_len:,} tokens" if smaller.seq_len else ""
        text = f"give each rank a batch of {smaller.batch_size}{tokens}"
        yield "smaller-batch", text, replace(question, workload=smaller)
    if length and leanest.version == 2 and cluster.fsdp_ranks % (cp := cluster.cp * factor) == 0:
        changed = replace(question, target=replace(target, cp=cp), cluster=replace(cluster, cp=cp))
        yield "context-parallel", f"split each sequence over {cp} ranks (--cp {cp})", changed
