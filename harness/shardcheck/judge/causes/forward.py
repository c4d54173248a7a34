"""Mistakes in how the wrapped model is run."""

from collections.abc import Iterator

from shardcheck.data.facts import Bypassed, LossyCast, OutputModified, Wrapped
from shardcheck.judge.cause import TRAINING_OR_CRASH, Diagnosis, cause
from shardcheck.judge.causes.gathering import whole_operand
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, subject

# An angle that is off by this much moves its sine by up to a tenth of the sine's amplitude.
_GRAVE_RADIANS = 0.1


@cause(
    "bypassed-forward",
    mistake="A weight is used while its unit is not gathered: `.forward()` or another method is "
    "called, or a module or weight is reached from outside its unit's forward.",
    evidence="A parameter is used outside its unit's forward, and the run then crashes or leaves "
    "the reference.",
    fix="call the unit itself, as in model(x), and use its weights only inside its forward. For "
    "another method, FSDP2 has register_fsdp_forward_method, and FSDP1 summon_full_params.",
)
def bypassed_forward(evidence: Evidence) -> Iterator[Diagnosis]:
    # A crash may come while a script winds down, as when it generates text.
    run = evidence.fsdp if evidence.fsdp.finished else evidence.fsdp.whole
    facts = [f for f in run.each(Bypassed) if evidence.untied.isdisjoint(f.names)]
    if facts and evidence.went_wrong and not whole_operand(evidence):
        fact = max(facts, key=lambda each: each.crashed_there)
        yield Diagnosis(
            "gradients-match" if evidence.fsdp.finished else "completes",
            f"{fact.names[0]} is used outside the forward of its unit\n"
            f"The code{at(fact.location)} gets only a shard, "
            f"since {evidence.unit_of(fact.names[0]) or 'the unit'} is not gathered there.",
            fact.names,
            explains=TRAINING_OR_CRASH,
            fix=_fix_for_bypass(evidence, next((f for f in facts if f.was_called), fact)),
            location=fact.location,
        )


def _fix_for_bypass(evidence: Evidence, fact: Bypassed) -> str:
    unit, module = evidence.unit_of(fact.names[0]), fact.names[0].rpartition(".")[0]
    if not fact.was_called and fact.is_in_another_unit:
        if unit == module:
            return f"do not wrap {unit}: leave it to the unit whose forward reads its weight."
        return f"read it inside the forward of {unit}, and return what you need from there."
    if not fact.was_called:
        gather = "summon_full_params" if evidence.version == 1 else "full_tensor()"
        return (
            f"move that code into the forward of {unit}. If it needs no gradient, gather the "
            f"weight with {gather} instead."
        )
    call = f"call {unit} itself, since .forward(), other methods and submodules skip FSDP's hooks."
    if evidence.version == 2:
        return f"{call} For a method such as generate, use register_fsdp_forward_method."
    if fact.is_in_another_unit:
        return f"{call} Or make {module} a unit."
    return (
        f"{call} Run a method such as generate inside "
        "`with FSDP.summon_full_params(model, recurse=False):`, on every rank."
    )


@cause(
    "output-modified",
    mistake="A unit returns a view, which is then changed in place. That drops the hook with "
    "which FSDP gathers the unit for backward, so its gradients are wrong or missing.",
    evidence="A view that a unit returned has been written to before backward, and the run then "
    "crashes or leaves the reference.",
    fix="write x = x + y rather than x += y, or clone the output first.",
)
def output_modified(evidence: Evidence) -> Iterator[Diagnosis]:
    facts = list(evidence.fsdp.each(OutputModified))
    if facts and evidence.went_wrong:
        modules = dict.fromkeys(fact.module for fact in facts)
        yield Diagnosis(
            "gradients-match" if evidence.fsdp.finished else "completes",
            f"The output of {subject(modules)} is changed in place\n"
            f"It is a view, returned{at(facts[0].location)}, and FSDP's backward hook is lost.",
            modules,
            explains=TRAINING_OR_CRASH,
            location=facts[0].location,
        )


@cause(
    "lossy-cast",
    mistake="The precision policy rounds a buffer or an input that needs fp32, such as rotary "
    "frequencies or positions. The model is quietly worse, the more so on long sequences.",
    evidence="A tensor that FSDP rounded ends up as an angle or an index. Where accelerate "
    "rounds the buffers unasked, it is only a warning until an angle is off by "
    f"{_GRAVE_RADIANS} radians.",
    fix="keep it in fp32: buffer_dtype=torch.float32 for a buffer; for an input, pass integers, "
    "or switch the cast of forward inputs off.",
)
def lossy_cast(evidence: Evidence) -> Iterator[Diagnosis]:
    # A rounded input that ends up as a slightly wrong angle is ordinary data: its sine loses no
    # more precision than any other function of it.
    casts = evidence.reference.each(LossyCast)
    facts = [each for each in casts if each.is_buffer or each.use is None or _is_grave(each)]
    facts.sort(key=lambda each: (not _is_grave(each), -each.error))
    if not facts:
        return
    worst, wrapped = facts[0], evidence.fsdp.first(Wrapped)
    # A small error in a buffer counts too: a check's sequences are short, and the error of a rotary
    # frequency grows with the position. accelerate rounds buffers unasked, which is only a warning.
    is_error = _is_grave(worst) or (worst.is_buffer and not (wrapped and wrapped.by_accelerate))
    what = worst.source if worst.is_buffer else f"An input of {worst.source or 'the root'}"
    effect = {
        "angle": f"An angle{at(worst.location)} is off by {worst.error:.2g} radians, "
        "and more at later positions.",
        "index": f"An index{at(worst.location)} is off by {worst.error:g}.",
        None: f"It holds whole numbers, which change by up to {worst.error:g}.",
    }
    yield Diagnosis(
        "precision" if is_error else "loss-curve",
        f"{what} is rounded to {worst.dtype}, and needs fp32\n{effect[worst.use]}",
        dict.fromkeys(fact.source for fact in facts),
        severity="error" if is_error else "warning",
        fix="leave buffers in fp32: MixedPrecision(buffer_dtype=torch.float32). accelerate "
        "rounds them under FSDP1, and not with fsdp_version: 2."
        if worst.is_buffer
        else "pass it as integers, or set cast_forward_inputs=False (in FSDP1 also "
        "cast_root_forward_inputs) and cast the other inputs yourself.",
        location=worst.location,
    )


def _is_grave(cast: LossyCast) -> bool:
    return cast.use == "index" or (cast.use == "angle" and cast.error >= _GRAVE_RADIANS)
