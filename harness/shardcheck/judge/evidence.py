"""The traces of a check, and what the checks and the causes both read from them."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from shardcheck.data.facts import OptimizerSeen, ParamsWithGrad, Rates, Unmirrored, Untied, Wrapped
from shardcheck.data.finding import Location
from shardcheck.data.gradients import Holder, Replayed
from shardcheck.data.joined import JoinedCompared, NotJoined
from shardcheck.data.layout import Layout
from shardcheck.data.progress import AskedToStop, LastLineRun, RanDry
from shardcheck.data.trace import Comparison, Difference, Point, Step, Trace
from shardcheck.judge.saves.contents import Contents, contents_of
from shardcheck.judge.saves.history import History


@dataclass(frozen=True)
class Expectations:
    """What is known of the program before it runs."""

    steps: int
    unused: Collection[str] = ()
    """Glob patterns of the parameters and modules that are meant to get no gradient."""
    is_third_party: bool = False
    """The program is a script or a stock architecture, so its author could not fill in `unused`."""
    is_script: bool = False
    finishes: bool = False
    """The script is wound down after the compared steps, and not ended there."""
    fsdp_optional: bool = False
    """The program may use DDP or hand-written parallelism, and no FSDP."""

    def is_unused(self, name: str) -> bool:
        return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in self.unused)


@dataclass(frozen=True)
class Mismatch:
    """The tensors that differ by more than rounding at one point, the worst first."""

    point: Point
    step: int
    differences: Mapping[str, Difference]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.differences)

    @property
    def is_of_gradients(self) -> bool:
        return self.point != "update"


@dataclass(frozen=True)
class Resumption:
    """The FSDP runs of the `resume` check."""

    after: int
    """The number of steps before the checkpoint is saved."""
    until_saved: Trace
    restored: Trace | None
    """None if saving failed."""
    unbroken: Trace | None = None
    """For a script, the launch that saved, which went on. A scenario's is the main FSDP run."""
    has_arguments: bool = False
    """The user gave the second launch of a script arguments that are to make it resume."""


@dataclass(frozen=True)
class Trail:
    """The two runs again, with more recording. See [Note: The trail]."""

    evidence: "Evidence"
    step: int
    """The one in which the check went wrong."""


@dataclass(frozen=True)
class Evidence:
    """Two runs that were compared in lock step, and the further experiments that were made.

    The reference never uses FSDP. The leader is the FSDP run in the evidence that is judged, but
    a second run *without* FSDP in the nested `control` and `joined`. Code that may see a nested
    one therefore reads `leader`, and all other code reads the same trace as `fsdp`.
    """

    leader: Trace
    reference: Trace
    """Its rank 0 holds the `Comparison`s of the two runs."""
    expected: Expectations
    control: "Evidence | None" = None
    """The reference against a copy of itself. Run only when a difference has no known cause."""
    joined: "Evidence | None" = None
    """One step without FSDP on all the ranks' batches joined into one, against the reference."""
    resumption: Resumption | None = None
    in_train_mode: Trace | None = None
    """The FSDP run again in train mode. Run only if eval mode may have disabled checkpointing."""
    one_process: JoinedCompared | NotJoined | None = None
    """What `joined` is for a scenario, for a script."""
    twin: Trace | None = None
    """One step beside the unsharded twin. Run only if the model is tensor-parallel."""
    replay: Trace | None = None
    """The process that replayed the tapes of the FSDP run."""
    on_one_rank: Replayed | None = None
    """The first step again. Run only if the gradient seems off by the number of ranks."""
    provoked: "Evidence | None" = None
    """The FSDP run with a magnified loss, and its tape. Run only if it may clip by hand."""
    trail: Trail | None = None
    """Recorded only if an error's finding lacks a cause or a line."""
    model: int = 0
    """Which of the script's models it is about, in the order in which they start training."""
    all_models: "Evidence | None" = None
    """The evidence that this model's part was cut from."""

    def of_model(self, index: int) -> "Evidence":
        leader, reference = self.leader.of_model(index), self.reference.of_model(index)
        return replace(self, leader=leader, reference=reference, model=index, all_models=self)

    def through(self, step: int) -> "Evidence":
        leader, reference = self.leader.through(step), self.reference.through(step)
        return replace(self, leader=leader, reference=reference)

    def with_replay(self, replay: Trace) -> "Evidence":
        """Without a reference, only the tape knows which tensors of one name are replicas."""
        evidence = replace(self, replay=replay)
        if not evidence.unmirrored:
            return evidence
        regions: dict[Holder, Hashable] = {}
        for replayed in evidence.replayed:
            for members in replayed.replicas:
                regions.update(dict.fromkeys(members, members[0]))
        leader = self.leader.with_regions(lambda rank, name: regions.get((rank, name), rank))
        return replace(evidence, leader=leader)

    @property
    def fsdp(self) -> Trace:
        """The FSDP run. Do not read this of `control` or `joined`, which have none."""
        return self.leader

    @property
    def layout(self) -> Layout:
        return self.leader.layout

    @property
    def version(self) -> int | None:
        """1 for FullyShardedDataParallel, 2 for `fully_shard`, None if nothing is wrapped."""
        return self.layout.units[0].settings.version if self.layout.units else None

    def unit_of(self, name: str) -> str | None:
        parameter = self.layout.parameters.get(name)
        return parameter.unit if parameter else None

    # How the two runs compared.

    @cached_property
    def optimizer_steps(self) -> dict[int, tuple[Step, ...]]:
        """The leader's steps by number, from 1, without those that a loss scaler skipped."""
        steps = enumerate(self.leader.steps, start=1)
        return {number: ranks for number, ranks in steps if not all(s.skipped for s in ranks)}

    @cached_property
    def all_comparisons(self) -> list[Comparison]:
        """Every comparison, except of the overflowed gradients of a step that was skipped."""
        skipped = set(range(1, len(self.leader.steps) + 1)) - set(self.optimizer_steps)
        return [
            each
            for each in self.reference.of_rank(0, Comparison)
            if not (each.step in skipped and each.point in ("backward", "step"))
        ]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The comparisons in which a difference can be blamed on FSDP."""
        if self.unmirrored or self.is_unrepeatable:
            return []
        until = self.inputs_differ_at or math.inf
        return [each for each in self.all_comparisons if each.step < until]

    @cached_property
    def unmirrored(self) -> Unmirrored | None:
        """Why the reference is no witness, if it is none."""
        found = self.leader.first(Unmirrored) or self.reference.first(Unmirrored)
        if (found and not found.runs_differ) or self.replay is None or not self.layout.parameters:
            return found
        if not self.layout.units:
            return Unmirrored("FSDP is not on")
        if self.is_model_parallel and not self.layout.is_plain_fsdp(self.leader.world_size):
            return Unmirrored("the ranks hold different parts of the model")
        return found

    @cached_property
    def replayed(self) -> list[Replayed]:
        """The steps that the tape followed."""
        return list(self.replay.each(Replayed)) if self.replay else []

    @property
    def is_model_parallel(self) -> bool:
        """Whether ranks exchange activations, and not only weights and gradients."""
        return any(each.ranks_in_a_model > 1 for each in self.replayed)

    @property
    def is_unrepeatable(self) -> bool:
        """Two runs without FSDP differ too."""
        return self.control is not None and bool(self.control.mismatches)

    @cached_property
    def inputs_differ_at(self) -> int | None:
        """The step of the first mismatch, if the two runs were given different inputs in it."""
        mismatches = self._mismatches_in(self.all_comparisons)
        step = mismatches[0].step if mismatches else 0
        if not 0 < step <= min(len(self.leader.steps), len(self.reference.steps)):
            return None
        pairs = zip(self.leader.steps[step - 1], self.reference.steps[step - 1], strict=True)
        return step if any(ours.inputs != theirs.inputs for ours, theirs in pairs) else None

    @cached_property
    def compared_steps(self) -> list[int]:
        """The numbers of the optimizer steps whose updates were compared."""
        updates = (each for each in self.comparisons if each.point == "update" and each.compared)
        return [each.step for each in updates if each.step in self.optimizer_steps]

    def judged_differences(self, comparison: Comparison) -> Mapping[str, Difference]:
        """The differences that count against the run if they are larger than rounding."""
        if comparison.point == "start":
            # Random initialisation may rightly differ. The `sharded-init` rule judges it.
            return {}
        if comparison.point == "backward":
            # The program may yet all-reduce the gradient of a parameter outside the units.
            return {name: d for name, d in comparison.differences.items() if self.unit_of(name)}
        return comparison.differences

    @cached_property
    def mismatches(self) -> list[Mismatch]:
        return self._mismatches_in(self.comparisons)

    def _mismatches_in(self, comparisons: Iterable[Comparison]) -> list[Mismatch]:
        mismatches = []
        for each in comparisons:
            found = self.judged_differences(each)
            if names := [name for name in found if not found[name].is_noise]:
                names.sort(key=lambda name: -found[name].in_tolerances)
                mismatches.append(Mismatch(each.point, each.step, {n: found[n] for n in names}))
        return mismatches

    @property
    def divergence(self) -> Mismatch | None:
        """The first mismatch. Later ones may merely follow from it."""
        return self.mismatches[0] if self.mismatches else None

    @cached_property
    def whole(self) -> "Evidence":
        """With the steps that were taken while the script wound down."""
        return replace(self, leader=self.leader.whole, reference=self.reference.whole)

    @property
    def late_divergence(self) -> Mismatch | None:
        """The first mismatch while the script wound down, if the model was used after it."""
        if not self.leader.has_wound_down or (first := self.whole.divergence) is None:
            return None
        end = self.leader.whole.first(LastLineRun)
        last = end.closed_steps if end else len(self.leader.whole.steps)
        # An export may merge adapters into its gathered weights. In the reference those are the
        # model's own.
        is_saved = any(each.save.progress.steps == first.step for each in self.saves)
        if is_saved and not first.is_of_gradients:
            return None
        return first if len(self.leader.steps) < first.step <= last else None

    @property
    def was_cut_short(self) -> bool:
        """Whether winding down has skipped steps that the real job takes."""
        run = self.leader.whole
        return bool(run.first(AskedToStop)) or any(each.is_training for each in run.each(RanDry))

    def mismatched(self, *points: Point) -> set[str]:
        """The FQNs that mismatch at one of these points, in any step."""
        return set().union(*(each.names for each in self.mismatches if each.point in points))

    # What happened in the FSDP run.

    @property
    def wrapped_at(self) -> Location | None:
        """The line of a script that first applies FSDP."""
        wrapped = self.fsdp.first(Wrapped)
        return wrapped.location if wrapped and self.expected.is_script else None

    @property
    def never_stepped(self) -> bool:
        """A script ended with no optimizer step, and changed no weight by hand either."""
        return self.expected.is_script and not (self.fsdp.first(OptimizerSeen) or self.moved)

    @property
    def is_only_warming_up(self) -> bool:
        """No weight has moved, under a rate that is 0 or has yet to reach its full size."""
        facts = self.fsdp.of_rank(0, Rates)
        if self.moved or not facts:
            return False
        rates = [max(fact.by_name.values()) for fact in facts]
        return not any(rates) or facts[0].are_below_base or rates[-1] > rates[0]

    @property
    def went_wrong(self) -> bool:
        return bool(self.mismatches) or not self.fsdp.finished

    # What was saved.

    @property
    def job(self) -> "Evidence":
        return self.all_models or self

    @cached_property
    def history(self) -> History:
        """Of all models, since the first may be saved while the next is set up."""
        return History(self.job.leader.whole)

    @cached_property
    def saves(self) -> list[Contents]:
        return contents_of(self.leader, self.history, self.saves_of_the_reference)

    @cached_property
    def saves_of_the_reference(self) -> list[Contents]:
        if self.unmirrored or self.reference.whole.first(Unmirrored):
            return []
        saves = contents_of(self.reference, History(self.job.reference.whole))
        # Once the runs have come apart, their files may well differ.
        first = self.whole.divergence
        return [e for e in saves if first is None or e.save.progress <= (self.model, first.step)]

    # Sets of parameters, by FQN.

    @cached_property
    def trainable(self) -> list[str]:
        return [name for name, p in self.layout.parameters.items() if p.trainable and p.numel]

    @cached_property
    def with_gradient(self) -> set[str]:
        """Non-zero in the FSDP run, since FSDP1 gives unused parameters a gradient of zeros."""
        steps = self.fsdp.rank_steps
        return _non_zero(step.reduced for step in steps) | _non_zero(step.applied for step in steps)

    @cached_property
    def in_use(self) -> set[str]:
        """The parameters that backward reaches, with or without FSDP."""
        reached = [fact.names for fact in self.reference.each(ParamsWithGrad)]
        if len(self.reference.steps) < len(self.fsdp.steps):
            # The reference ended early and cannot tell, so a gradient of zeros counts as well.
            reached += [frozenset(step.reduced) for step in self.fsdp.rank_steps]
        return self.with_gradient.union(*reached)

    @cached_property
    def moved(self) -> set[str]:
        """The parameters that some step of the FSDP run changed."""
        return _non_zero(step.moved for step in self.fsdp.rank_steps)

    @cached_property
    def untied(self) -> set[str]:
        """The halves of broken ties. They can look like any other fault, so rules skip them."""
        return set().union(*(fact.names for fact in self.fsdp.each(Untied)))

    @cached_property
    def in_optimizer(self) -> set[str]:
        """The parameters that some optimizer of the FSDP run holds."""
        return set().union(*(seen.settings for seen in self.fsdp.each(OptimizerSeen)))


def _non_zero(norms_by_step: Iterable[Mapping[str, float]]) -> set[str]:
    names: set[str] = set()
    for norms in norms_by_step:
        names.update(name for name, norm in norms.items() if norm)
    return names
