"""Mistakes in what is wrapped."""

from collections import Counter
from collections.abc import Iterator

from shardcheck.data.facts import OptimizerSeen, ShardedLate, Untied
from shardcheck.data.layout import Layout, is_within
from shardcheck.judge.agreement import disagreeing, gap, split_at_start
from shardcheck.judge.cause import EVERYTHING, TRAINING, Diagnosis, cause
from shardcheck.judge.endings import culprit
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, listed, subject


@cause(
    "wrap-order",
    mistake="A module is sharded after a unit around it, which has taken its parameters already.",
    evidence="`fully_shard` raises for a module that lies inside an earlier unit.",
    fix="shard inner modules first. accelerate shards the embeddings and the final norm last, so "
    "name no class that contains them.",
)
def wrap_order(evidence: Evidence) -> Iterator[Diagnosis]:
    if late := evidence.fsdp.first(ShardedLate):
        yield Diagnosis(
            "completes",
            f"{late.path} is sharded after the {late.parent} around it\n"
            f"`fully_shard`{at(late.location)} finds its parameters sharded already.",
            [late.path],
            explains=EVERYTHING,
            location=late.location,
        )


@cause(
    "not-sharded",
    mistake="FSDP was never applied, or the launcher fell back to DDP or to plain copies. "
    "Training may be right, but each rank holds the whole model and a pass would mean nothing.",
    evidence="No parameter of the model that trains belongs to an FSDP unit.",
    fix="call fully_shard on the layers and the root, or train the FSDP wrapper; "
    "with accelerate, set distributed_type: FSDP.",
)
def not_sharded(evidence: Evidence) -> Iterator[Diagnosis]:
    # A script may call its model, and crash, before it gets to wrap it.
    is_too_early = evidence.expected.is_script and not evidence.fsdp.steps
    if evidence.layout.parameters and not (evidence.layout.units or is_too_early):
        message = "FSDP is not on\nNo parameter belongs to a unit, so nothing is sharded."
        yield Diagnosis("sharded", message, explains=TRAINING)


@cause(
    "unsynced-parameter",
    mistake="A trainable parameter lies outside every unit, or FSDP is told to ignore it. Its "
    "gradient is never averaged, so each rank trains its own copy while the loss still falls.",
    evidence="The parameter gets a gradient and belongs to no unit. It is only a warning if the "
    "ranks agree on it although their losses differ, as when the program averages it by hand.",
    fix="call fully_shard(model) on the root, after its layers.",
)
def unsynced_parameter(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from _held_outside_the_model(evidence)
    crash = culprit(evidence.fsdp)
    mixes_tensors = bool(crash and "DTensor" in crash[1].error)
    loose = [
        name
        for name, parameter in evidence.layout.parameters.items()
        if parameter.unit is None
        and name not in evidence.untied
        and (name in evidence.in_use or (mixes_tensors and parameter.trainable))
    ]
    if not (loose and evidence.layout.units):
        return
    drift = _drift(evidence, loose)
    differ = any(len({step.loss for step in ranks}) > 1 for ranks in evidence.taken.values())
    is_ignored = evidence.layout.parameters[loose[0]].ignored
    fix = "ignore only frozen parameters, and add none after wrapping." if is_ignored else ""
    if not fix and evidence.version == 1:
        fix = "wrap the whole model in FullyShardedDataParallel, not only its parts."
    if differ and not drift and not evidence.mismatched("step") & set(loose):
        message = f"{subject(loose, 'belongs', 'belong')} to no FSDP unit\n"
        message += "The program keeps the ranks in agreement by itself."
        yield Diagnosis("sharded", message, loose, severity="warning", fix=fix)
        return
    place = "Its unit ignores it" if is_ignored else "It belongs to no FSDP unit"
    steps = (step for ranks in evidence.taken.values() for step in ranks)
    yield Diagnosis(
        "ranks-agree" if drift else "sharded",
        f"{subject(loose, 'is', 'are')} not synchronised between ranks\n"
        f"{place}, so each rank trains its own copy.\n{drift}".rstrip(),
        loose,
        explains=EVERYTHING if mixes_tensors else TRAINING,
        also_fails=["sharded"],
        # Clipping carries one wrong gradient into all the others, and so does another start.
        is_local=all(s.applied == s.reduced for s in steps) and not split_at_start(evidence.fsdp),
        fix=fix,
        location=evidence.wrapped_at,
    )


def _drift(evidence: Evidence, names: list[str]) -> str:
    if not evidence.fsdp.steps:
        return ""
    samples = [step.weights for step in evidence.fsdp.steps[-1]]
    pairs = {name: pair for name, pair in disagreeing(samples).items() if name in names}
    if not pairs:
        return ""
    name, (a, b) = next(iter(pairs.items()))
    distance, losses = gap(samples[a][name], samples[b][name]), evidence.fsdp.losses
    amount = f" by {distance:.1e}" if distance else ""
    falls = " The loss still falls." if losses[-1] < losses[0] else ""
    return f"After step {len(losses)} ranks {a} and {b} differ{amount}.{falls}"


def _held_outside_the_model(evidence: Evidence) -> Iterator[Diagnosis]:
    digests = {
        pair for seen in evidence.reference.each(OptimizerSeen) for pair in seen.loose.items()
    }
    names = [name for name, count in Counter(name for name, _ in digests).items() if count > 1]
    if names and evidence.layout.units:
        yield Diagnosis(
            "ranks-agree",
            f"Each rank trains its own copy of {subject(sorted(names))}\n"
            "It is no parameter of the model, so FSDP does not average its gradient.",
            sorted(names),
            fix="make it a parameter of the wrapped model.",
        )


@cause(
    "partial-mesh",
    mistake="FSDP is given a mesh or a process group that leaves ranks out, such as only the shard "
    "dimension of an HSDP mesh. Each group of ranks then trains a model of its own.",
    evidence="A unit's shards and replicas together are fewer than the ranks, and its gradients "
    "leave the reference's.",
    fix="pass FSDP a mesh of all the data-parallel ranks: for HSDP, both of its dimensions.",
)
def partial_mesh(evidence: Evidence) -> Iterator[Diagnosis]:
    spans = {unit: unit.settings.shards * unit.settings.replicas for unit in evidence.layout.units}
    ranks = evidence.topology.data_parallel_size
    partial = {unit.name: span for unit, span in spans.items() if span < ranks}
    first = evidence.divergence
    if first and (names := [name for name in first.names if evidence.unit_of(name) in partial]):
        yield Diagnosis(
            "gradients-match",
            f"The gradient of {subject(partial)} is not averaged over all ranks\n"
            f"Its mesh has {min(partial.values())} of the {ranks}.",
            names,
            explains=TRAINING,
            step=first.step,
        )


@cause(
    "broken-tie",
    mistake="Tied weights fall into two units, or `to_empty` unties them. What should be one "
    "tensor is then two, which train apart.",
    evidence="Names that held one tensor before wrapping hold several at the first forward.",
    fix="keep the tied modules in one unit: leave them to the root, or wrap them together.",
)
def broken_tie(evidence: Evidence) -> Iterator[Diagnosis]:
    ties = evidence.fsdp.of_rank(0, Untied)
    if not ties:
        return
    tie = ties[0]
    units = dict.fromkeys(filter(None, map(evidence.unit_of, tie.names)))
    is_split = len(units) > 1 or not tie.by_to_empty
    how = f"They are held by {listed(units)}." if len(units) > 1 else "A unit took only one."
    yield Diagnosis(
        "sharded",
        f"{listed(tie.names)} were tied, and are now separate tensors\n"
        + (how if is_split else f"`to_empty`{at(tie.emptied_at)} gave each its own memory."),
        [name for each in ties for name in each.names],
        explains=EVERYTHING,
        fix="" if is_split else "tie them again after to_empty, before building the optimizer.",
        location=tie.emptied_at or evidence.wrapped_at,
    )


@cause(
    "single-unit",
    mistake="The wrap policy matched no block. Training is right, but all layers are gathered at "
    "once, so nothing is saved at peak. A warning.",
    evidence="One unit holds all the model's repeated layers.",
    fix="wrap each repeated layer; `shardcheck plan` lists the candidate classes.",
)
def single_unit(evidence: Evidence) -> Iterator[Diagnosis]:
    layout = evidence.layout
    blocks = _repeated_blocks(layout)
    inside = [p for p in layout.parameters.values() if p.unit and _is_in(p.name, blocks or [""])]
    holders = {parameter.name.rpartition(".")[0] for parameter in inside}
    owners = {parameter.unit for parameter in inside}
    if len(owners) == 1 and len(holders) > 1 and not _has_other_layers(layout):
        classes = listed(dict.fromkeys(layout.modules[path] for path in blocks)) if blocks else ""
        yield Diagnosis(
            "sharded",
            f"One unit, {owners.pop()}, holds every layer\n"
            "They are all gathered at once, so nothing is saved at peak.",
            severity="warning",
            fix=f"wrap each {classes}." if classes else "",
            location=evidence.wrapped_at,
        )


def _has_other_layers(layout: Layout) -> bool:
    """Layers need not be numbered: two units of one class, each made of several modules."""
    kinds = Counter(
        unit.kind
        for unit in layout.units
        if len({name.rpartition(".")[0] for name in unit.parameters}) > 1 and "" not in unit.modules
    )
    return any(count > 1 for count in kinds.values())


def _repeated_blocks(layout: Layout) -> list[str]:
    blocks = sorted(layout.layers)
    return blocks if len(blocks) > 1 else []


def _is_in(name: str, modules: list[str]) -> bool:
    return any(is_within(name, module) for module in modules)
