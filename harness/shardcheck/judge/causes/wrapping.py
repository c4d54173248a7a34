"""Mistakes in what is wrapped."""

from collections.abc import Iterable, Iterator
from itertools import chain

from shardcheck.data.facts import MixedUnit, ShardedLate, Untied
from shardcheck.data.layout import Layout, is_within
from shardcheck.judge.agreement import largest_gap, split_at_start, split_in
from shardcheck.judge.cause import TRAINING, TRAINING_OR_CRASH, Diagnosis, cause
from shardcheck.judge.causes.parallelism import lookalikes, unsynchronised_replicas
from shardcheck.judge.endings import culprit
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.loose import loose_tensors_apart
from shardcheck.judge.phrases import at, listed, ranks_named, subject


@cause(
    "wrap-order",
    mistake="A module is sharded after a unit around it, which has taken its parameters already. "
    "accelerate shards the embeddings and the final norm last, so under it this happens when a "
    "wrapped class contains them.",
    evidence="`fully_shard` raises for a module that lies inside an earlier unit.",
    fix="shard each inner module before any unit around it.",
)
def wrap_order(evidence: Evidence) -> Iterator[Diagnosis]:
    if late := evidence.fsdp.first(ShardedLate):
        yield Diagnosis(
            "completes",
            f"{late.path} is sharded after the {late.parent} around it\n"
            f"`fully_shard`{at(late.location)} finds its parameters sharded already.",
            [late.path],
            explains=TRAINING_OR_CRASH,
            location=late.location,
        )


@cause(
    "mixed-unit",
    mistake="FSDP1 flattens a unit's parameters into one tensor. So they must have one dtype, and "
    "without use_orig_params must be all frozen or all trainable. Adapters often are neither.",
    evidence="FSDP1 raises as it flattens parameters that differ in one of the two.",
    fix="give the modules that differ units of their own, as peft's fsdp_auto_wrap_policy does.",
)
def mixed_unit(evidence: Evidence) -> Iterator[Diagnosis]:
    if fact := evidence.fsdp.first(MixedUnit):
        own, others = fact.kinds
        fix = mixed_unit.fix
        if "frozen" in fact.kinds:
            fix = "wrap with use_orig_params=True."
        yield Diagnosis(
            "completes",
            f"FSDP1 cannot flatten {own} and {others} parameters into one unit\n"
            f"{subject(fact.names, 'is', 'are')} {own}, and the rest of that unit is {others}.",
            fact.names,
            explains=TRAINING_OR_CRASH,
            fix=fix,
            location=fact.location,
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
    if evidence.expected.fsdp_optional or is_too_early:
        return
    if evidence.layout.parameters and not evidence.layout.units:
        message = "FSDP is not on\nNo parameter belongs to a unit."
        if _are_plain_copies(evidence):
            yield Diagnosis("sharded", message, explains=TRAINING)
        else:
            fix = (
                f"{not_sharded.fix} If this job is meant to run without FSDP, pass --fsdp-optional."
            )
            yield Diagnosis("sharded", message, fix=fix)


def _are_plain_copies(evidence: Evidence) -> bool:
    """FSDP is expected, and the ranks exchange nothing that could stand in for it."""
    log = evidence.fsdp.ranks[0]
    calls = (call for made in log.collectives.values() for call in made)
    is_alone = not log.transfers and all((call.numel or 0) <= 1 for call in calls)
    return is_alone and not (evidence.layout.units or evidence.expected.fsdp_optional)


@cause(
    "unsynced-parameter",
    mistake="A trainable parameter lies outside every unit, or FSDP is told to ignore it. Its "
    "gradient is never averaged, so each rank trains its own copy while the loss still falls.",
    evidence="The parameter gets a gradient and belongs to no unit, or its replicas under another "
    "parallelism get different gradients. It is only a warning if the "
    "ranks agree on it although their losses differ, as when the program averages it by hand. "
    "Or the ranks' copies of a tensor that only the optimizer holds come apart.",
    fix="call fully_shard(model) on the root, after its layers.",
)
def unsynced_parameter(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from _held_outside_the_model(evidence)
    crash = culprit(evidence.fsdp)
    # Mixing a plain parameter with DTensors raises, possibly before any gradient is recorded.
    mixes_tensors = bool(crash and "DTensor" in crash[1].error)
    if evidence.unmirrored and not mixes_tensors:
        if not (_are_plain_copies(evidence) or split_at_start(evidence.fsdp)):
            yield from unsynchronised_replicas(evidence, _drifting(evidence))
        return
    loose = []
    for name, parameter in evidence.layout.parameters.items():
        trains = name in evidence.in_use or (mixes_tensors and parameter.trainable)
        if trains and parameter.unit is None and name not in evidence.untied:
            loose.append(name)
    if not (loose and evidence.layout.units):
        return
    drift = _drift(evidence, loose)
    steps = evidence.optimizer_steps.values()
    losses_differ = any(len({step.loss for step in ranks}) > 1 for ranks in steps)
    is_ignored = evidence.layout.parameters[loose[0]].ignored
    fix = "ignore only frozen parameters, and add none after wrapping." if is_ignored else ""
    if not fix and evidence.version == 1:
        fix = "wrap the whole model in FullyShardedDataParallel, not only its parts."
    if losses_differ and not drift and evidence.mismatched("step").isdisjoint(loose):
        message = f"{subject(loose, 'belongs', 'belong')} to no FSDP unit\n"
        message += "The program keeps the ranks in agreement by itself."
        yield Diagnosis("sharded", message, loose, severity="warning", fix=fix)
        return
    place = "Its unit ignores it" if is_ignored else "It belongs to no FSDP unit"
    is_clipped = any(step.applied != step.reduced for step in chain.from_iterable(steps))
    yield Diagnosis(
        "ranks-agree" if drift else "sharded",
        f"{subject(loose, 'is', 'are')} not synchronised between ranks\n"
        f"{place}, so each rank trains its own copy.\n{drift}".rstrip(),
        loose,
        explains=TRAINING_OR_CRASH if mixes_tensors else TRAINING,
        also_fails=["sharded"],
        # Clipping spreads one wrong gradient to all parameters, and so do unequal first weights.
        is_local=not (is_clipped or split_at_start(evidence.fsdp)),
        fix=fix,
        location=evidence.wrapped_at,
    )


def _drifting(evidence: Evidence) -> set[str]:
    """The parameters whose replicas differ after the last step."""
    last = [step.weights for ranks in evidence.fsdp.steps[-1:] for step in ranks]
    split = split_in(len(evidence.fsdp.steps), last)
    return set(split.names) if split else set()


def _drift(evidence: Evidence, names: list[str]) -> str:
    """A sentence on how far the ranks' copies are apart after the last step; "" if they agree."""
    losses = evidence.fsdp.losses
    if not losses:
        return ""
    samples = []
    for step in evidence.fsdp.steps[-1]:
        samples.append({name: each for name, each in step.weights.items() if name in names})
    if (split := split_in(len(losses), samples)) is None:
        return ""
    name, (a, b) = split.names[0], split.ranks
    distance = largest_gap(samples[a][name], samples[b][name])
    amount = f" by {distance:.1e}" if distance else ""
    falls = " The loss still falls." if losses[-1] < losses[0] else ""
    return f"After step {len(losses)} ranks {a} and {b} differ{amount}.{falls}"


def _held_outside_the_model(evidence: Evidence) -> Iterator[Diagnosis]:
    """Tensors that only the optimizer knows of, and whose copies differ between ranks."""
    found = [] if _are_plain_copies(evidence) else loose_tensors_apart(evidence)
    if not found:
        return
    first = min(found, key=lambda each: (each.severity != "error", each.step))
    names = list(dict.fromkeys(each.name for each in found if each.severity == first.severity))
    ranks = ranks_named(first.ranks).capitalize()
    if first.step:
        why = f"FSDP does not average its gradient. {ranks} differ from step {first.step}."
    else:
        why = f"FSDP does not make its copies alike. {ranks} start from different values."
    yield Diagnosis(
        "ranks-agree",
        f"Each rank trains its own copy of {subject(names)}\n"
        f"It is no parameter of the model, so {why}",
        names,
        severity=first.severity,
        fix="make it a parameter of the wrapped model, or start it alike on all ranks and "
        "all-reduce its gradient before each step.",
        step=first.step,
        rank=first.ranks[1],
        location=first.location if evidence.expected.is_script else None,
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
    ranks = evidence.fsdp.topology.data_parallel_size
    partial = {unit.name: span for unit, span in spans.items() if span < ranks}
    first = evidence.divergence
    if first and (names := [name for name in first.names if evidence.unit_of(name) in partial]):
        why, fix = f"Its mesh has {min(partial.values())} of the {ranks}.", ""
        settings = next(unit.settings for unit in spans if unit.name in partial)
        if (settings.version, settings.strategy, settings.replicas) == (1, "NO_SHARD", 1):
            why = "Its group to shard over has one rank. FSDP1 then uses NO_SHARD, in that group."
            fix = "shard over two ranks or more. To replicate only, use NO_SHARD on all ranks."
        yield Diagnosis(
            "gradients-match",
            f"The gradient of {subject(partial)} is not averaged over all ranks\n{why}",
            names,
            explains=TRAINING,
            fix=fix,
            step=first.step,
            location=evidence.wrapped_at,
        )


@cause(
    "broken-tie",
    mistake="Tied weights fall into two units, or `to_empty` unties them. What should be one "
    "tensor is then two, which train apart. So are the copies in two stages of a pipeline, unless "
    "their gradients are summed; that is a warning.",
    evidence="Names that held one tensor before wrapping hold several at the first forward, or two "
    "stages hold equal weights that get different gradients.",
    fix="keep the tied modules in one unit: leave them to the root, or wrap them together.",
)
def broken_tie(evidence: Evidence) -> Iterator[Diagnosis]:
    ties = evidence.fsdp.of_rank(0, Untied)
    if not ties:
        yield from lookalikes(evidence, across_stages=True)
        return
    tie = ties[0]
    units = dict.fromkeys(filter(None, map(evidence.unit_of, tie.names)))
    how, fix = "A unit took only one.", ""
    if len(units) > 1:
        how = f"They are held by {listed(units)}."
    elif tie.by_to_empty:
        how = f"`to_empty`{at(tie.emptied_at)} gave each its own memory."
        fix = "tie them again after to_empty, before building the optimizer."
    yield Diagnosis(
        "sharded",
        f"{listed(tie.names)} were tied, and are now separate tensors\n{how}",
        list(chain.from_iterable(each.names for each in ties)),
        explains=TRAINING_OR_CRASH,
        fix=fix,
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
    layers = sorted(layout.layers) if len(layout.layers) > 1 else []
    scope = layers or [""]  # Without repeated layers, look at the whole model.
    inside = [p for p in layout.parameters.values() if p.unit and is_within(p.name, *scope)]
    owners = {parameter.unit for parameter in inside}
    if len(owners) == 1 and _spans_modules(p.name for p in inside) and not _has_layer_units(layout):
        classes = listed(dict.fromkeys(layout.modules[path] for path in layers)) if layers else ""
        yield Diagnosis(
            "sharded",
            f"One unit, {owners.pop()}, holds every layer\n"
            "They are all gathered at once, so nothing is saved at peak.",
            severity="warning",
            fix=f"wrap each {classes}." if classes else "",
            location=evidence.wrapped_at,
        )


def _has_layer_units(layout: Layout) -> bool:
    """Whether two units look like layers that are not numbered: one class, several submodules."""
    inner_units = [unit for unit in layout.units if "" not in unit.modules]
    classes = [unit.kind for unit in inner_units if _spans_modules(unit.parameters)]
    return len(set(classes)) < len(classes)


def _spans_modules(parameters: Iterable[str]) -> bool:
    return len({name.rpartition(".")[0] for name in parameters}) > 1
