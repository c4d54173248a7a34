"""Mistakes in what a script saves. See [Note: What a save must hold]."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from shardcheck.data.facts import Wrapped
from shardcheck.data.parallelism import Parallelism
from shardcheck.data.progress import Unfinished
from shardcheck.judge.agreement import first_split
from shardcheck.judge.cause import Diagnosis, Symptom, cause
from shardcheck.judge.endings import culprit
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, ranks_named, subject
from shardcheck.judge.restoring import lost_in_the_run, lost_on_resuming
from shardcheck.judge.saves.contents import Contents, last_key
from shardcheck.judge.saves.flaws import (
    Flaw,
    FlawKind,
    flaws_of,
    has_weights,
    is_cast,
    is_vouched_for,
    ranks_without_moments,
    wrapper_key,
)
from shardcheck.judge.saves.history import Weight

_GATHER = (
    "gather first, on every rank: "
    "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))."
)
_GATHER_WITH_ACCELERATE = (
    "call accelerator.get_state_dict(model) on every rank, and save that: "
    "save_pretrained takes it as state_dict=."
)


def saved(evidence: Evidence) -> Iterator[Symptom] | None:
    """The `saved` check. None unless some save is known to be right, or to be wrong."""
    if (found := _first_flawed(evidence, "other")) is None:
        return iter(()) if any(map(is_vouched_for, evidence.saves)) else None
    contents, names = found[0], _names(found[1])
    symptom = Symptom(
        "saved",
        f"{contents.save.name} holds other values than it does without FSDP\n"
        f"{subject(names, 'is', 'are')} not what training made of it. {_when(contents)}",
        parameters=tuple(names),
        step=contents.save.progress.steps,
        location=contents.save.location,
        is_consequence=True,
    )
    return iter([symptom])


def unrecognised_saves(evidence: Evidence) -> list[Contents]:
    """For each line and name, a save of weights that is known neither to be right nor wrong."""
    by_origin: dict[object, list[Contents]] = {}
    for each in evidence.saves:
        if has_weights(each) or each.save.read_error:
            by_origin.setdefault((each.save.first.lines, each.save.family), []).append(each)
    settled = (is_vouched_for, flaws_of)
    return [
        saves[0] for saves in by_origin.values() if not any(f(e) for f in settled for e in saves)
    ]


def saved_notes(evidence: Evidence) -> Iterator[str]:
    vouched = (each for each in evidence.saves if is_vouched_for(each))
    if old := next((each for each in vouched if each.earlier[1] and not each.held), None):
        yield f"{old.save.name} holds the weights of step {old.earlier[0]}. {_when(old)}"
    for contents in () if any(saved_stale.rule(evidence)) else unrecognised_saves(evidence):
        name = contents.save.name
        if contents.save.read_error:
            yield f"{name} could not be read back: {contents.save.read_error}"
        elif _untrained_in(contents, [contents]):
            yield f"{name} holds weights from before the first step. {_when(contents)}"
        else:
            yield f"Not all trained weights were recognised in {name}. They may have another form."


@cause(
    "saved-shard",
    mistake="A rank saves its own shards as if they were the model: DTensors, or FSDP1's flat and "
    "empty views. The file cannot be loaded, and the other ranks' values are in no file.",
    evidence="A saved tensor is one rank's part of a weight, or has another shape than in the "
    "reference's file. A warning if only the optimizer's state is saved that way.",
    fix=_GATHER,
)
def saved_shard(evidence: Evidence) -> Iterator[Diagnosis]:
    if found := _first_flawed(evidence, "shard", "shape"):
        contents, (first, *_) = found
        names = _names(found[1])
        whose = f"the shards of {ranks_named(contents.save.ranks)}"
        others = f" The same goes for {subject(names[1:])}." if names[1:] else ""
        detail = f"It has only {whose}: {first.detail} {first.name}.{others}"
        headline = "does not hold the trained weights"
        yield _diagnosis(contents, headline, detail, names, fix=_how_to_gather(evidence))
        return
    partial = next(filter(ranks_without_moments, evidence.saves), None)
    if partial and not (lost_in_the_run(evidence) or lost_on_resuming(evidence)):
        yield _diagnosis(
            partial,
            "holds only a part of the optimizer's state",
            f"The shards of {ranks_named(ranks_without_moments(partial))} are in no file, so the "
            "job cannot resume from it.",
            is_error=False,
            fix="save get_optimizer_state_dict(model, optimizer, options="
            "StateDictOptions(full_state_dict=True)), called on every rank. Load it with "
            "set_optimizer_state_dict and the same options.",
        )


@cause(
    "saved-stale",
    mistake="What is saved is a copy that does not train: a state dict from before the steps, or "
    "a second model that never gets the trained weights. Without FSDP a state dict follows the "
    "weights, and with it not.",
    evidence="The file holds the weights from before the first step, or unrelated ones. A warning "
    "if a longer run may yet update them, or if they are those of an earlier step.",
    fix="take the state dict from the wrapped model, at the time of each save.",
)
def saved_stale(evidence: Evidence) -> Iterator[Diagnosis]:
    if found := _first_flawed(evidence, "untrained"):
        names = _names(found[1])
        detail = f"{subject(names, 'is', 'are')} as before the first step."
        yield _diagnosis(found[0], "holds untrained weights", detail, names)
    elif found := _first_flawed(evidence, "unrelated"):
        names = _names(found[1])
        detail = f"{subject(names, 'has', 'have')} no likeness to what was trained."
        fix = (
            "see how the saved model gets its weights: does each key load, each shard in its place?"
        )
        yield _diagnosis(found[0], "does not hold the trained weights", detail, names, fix=fix)
    elif diagnosis := _untrained_in_both_runs(evidence):
        yield diagnosis
    elif found := _first_flawed(evidence, "earlier"):
        yield _diagnosis(
            found[0],
            f"holds the weights of step {found[0].earlier[0]}",
            "Without FSDP it holds the latest ones. That is right if you keep the best so far.",
            _names(found[1]),
            is_error=False,
        )


def _untrained_in_both_runs(evidence: Evidence) -> Diagnosis | None:
    """A teacher or a slow average may be saved beside the weights that train."""
    for together in _by_step(evidence):
        if any(each.recognised or flaws_of(each) for each in together):
            continue
        for contents in together:
            if names := _untrained_in(contents, together):
                detail = f"{subject(names, 'is', 'are')} as before the first step."
                may_move_later = evidence.was_cut_short or is_cast(contents)
                if may_move_later:
                    detail += " That is right for a copy that only a longer run would update."
                headline = "holds untrained weights"
                return _diagnosis(contents, headline, detail, names, is_error=not may_move_later)
    return None


def _untrained_in(contents: Contents, together: Sequence[Contents]) -> list[str]:
    """The weights that have moved and are saved as they began, if they make up most of it."""
    trained = {each.name for each in contents.trained}
    first = {each for found in contents.untrained.values() for each in found}
    stale = [each for each in first if each.name in trained and not each.fingerprint.is_constant]
    is_most = _elements(stale) > sum(each.unknown_elements for each in together)
    return sorted({each.name for each in stale}) if is_most else []


@cause(
    "saved-incomplete",
    mistake="Trained weights are in no file: a filter on names that wrapping has changed drops "
    "them, one stage of a pipeline saves alone, an adapter is saved without the new head, or a "
    "rank with an empty state dict writes the same file.",
    evidence="The file lacks a weight that the reference's file has, or one that only other ranks "
    "hold. A warning if the saving rank leaves it out with and without FSDP.",
    fix="save every parameter that trains, from the state dict of the whole model.",
)
def saved_incomplete(evidence: Evidence) -> Iterator[Diagnosis]:
    if found := _first_flawed(evidence, "overwritten"):
        names = _names(found[1])
        detail = f"{found[1][0].detail} writes the same file without {subject(names)}."
        headline = "is lost if the wrong rank writes it last"
        yield _diagnosis(found[0], headline, detail, names, fix="save on rank 0 only.")
    elif found := _first_flawed(evidence, "missing"):
        names = _names(found[1])
        detail = f"{subject(names, 'is', 'are')} in it without FSDP, and not with it."
        yield _diagnosis(found[0], "lacks trained weights", detail, names)
    elif not (any(map(flaws_of, evidence.saves)) or first_split(evidence.fsdp)):
        steps = [each for each in _by_step(evidence) if any(save.recognised for save in each)]
        # One save that has them all is enough: the others may be exports of a part.
        if steps and all(map(_in_no_file, steps)):
            yield _left_out(steps[0])


def _left_out(together: Sequence[Contents]) -> Diagnosis:
    saves, missing = [each for each in together if each.recognised], _in_no_file(together)
    names = list(dict.fromkeys(each.name for each in missing))
    writers = {rank for each in saves for rank in each.save.ranks}
    if saves[0].save.first.format == "distributed":  # Only one of its writers has read it back.
        writers = {rank for weight in _held_by(saves) for rank in weight.ranks}
    if others := sorted({r for w in missing if writers.isdisjoint(w.ranks) for r in w.ranks}):
        detail = f"No file has {subject(names)}, as trained on {ranks_named(others)}."
        fix = "save every rank's part of the model, under names that no other part has."
        return _diagnosis(saves[0], "lacks trained weights", detail, names, fix=fix)
    detail = f"{subject(names, 'trains, and is', 'train, and are')} in no file."
    return _diagnosis(saves[0], "lacks trained weights", detail, names, is_error=False)


def _held_by(saves: Sequence[Contents]) -> list[Weight]:
    return [each for save in saves for weights in save.recognised.values() for each in weights]


def _in_no_file(together: Sequence[Contents]) -> list[Weight]:
    """The trained weights that these saves lack, unless they may be there in another form."""
    held = {(each.name, each.ranks): each.model for each in _held_by(together)}
    # A whole second model, such as a critic, need not be kept.
    trained = (each for each in together[0].trained if each.model in held.values())
    missing = [each for each in trained if (each.name, each.ranks) not in held]
    return missing if _elements(missing) > sum(each.unknown_elements for each in together) else []


@cause(
    "saved-names",
    mistake="The keys of the file have the name of a wrapper in them, such as "
    "`_fsdp_wrapped_module` or `_orig_mod`. The plain model does not find its weights there, and "
    "`from_pretrained` or `strict=False` go on with random ones.",
    evidence="A trained weight is saved under such a key. A warning if it is DDP's or "
    "`torch.compile`'s, in a checkpoint with the optimizer's state, which the job may load itself.",
    fix="save what get_model_state_dict(model) returns: its keys are the unwrapped model's.",
)
def saved_names(evidence: Evidence) -> Iterator[Diagnosis]:
    has_ddp = any("DDP" in each.kinds for each in evidence.fsdp.each(Parallelism))
    found = []
    for together in _by_step(evidence):
        is_for_resuming = any(each.save.optimizer for each in together)
        for contents in (each for each in together if not flaws_of(each)):
            if wrapped := wrapper_key(contents, has_ddp):
                key, wrapper = wrapped
                detail = f"{last_key(key)} has the wrapper's `{wrapper}` in it."
                is_error = "_wrapped_" in wrapper or not is_for_resuming
                headline = "has keys that the unwrapped model does not load"
                names = [contents.recognised[key][0].name]
                found.append(_diagnosis(contents, headline, detail, names, is_error=is_error))
    if found:
        yield min(found, key=lambda each: each.severity != "error")


@cause(
    "save-fails",
    mistake="Saving raises under FSDP, as safetensors does for a DTensor. The job crashes, or "
    "catches the error and trains on. Or it writes views of memory that FSDP has freed.",
    evidence="The reference saves its weights at a step at which the FSDP run saves none, or a "
    "file that cannot be read.",
    fix=_GATHER,
)
def save_fails(evidence: Evidence) -> Iterator[Diagnosis]:
    fix = _how_to_gather(evidence)
    for contents in evidence.saves:
        reference = contents.reference
        if "storage" in contents.save.read_error and reference and has_weights(reference):
            detail = f"Loading it raises {contents.save.read_error}"
            yield _diagnosis(contents, "cannot be read", detail, fix=fix)
            return
    if crashed := _crashed_in(evidence):
        detail = f"Only with FSDP, the save raises {crashed.save.write_error}"
        diagnosis = _diagnosis(crashed, "is not written", detail, fix=fix)
        yield replace(diagnosis, explains={"completes"})
        return
    wanted = next((e for e in evidence.saves_of_the_reference if _is_skipped(e, evidence)), None)
    if wanted is None:
        return
    errors = (each.save.write_error for each in evidence.saves if each.reference is wanted)
    if error := max(errors, default=""):
        detail = f"Only with FSDP, the script catches {error}"
    else:
        detail = "Only with FSDP, the script skips this save or hides an error."
        fix = "see what keeps the script from that line: let any exception there through."
    yield _diagnosis(wanted, "is not written", detail, fix=fix)


def _crashed_in(evidence: Evidence) -> Contents | None:
    """The save whose error has ended the FSDP run, if the reference makes it."""
    found = culprit(evidence.fsdp)
    for each in evidence.saves if found else ():
        error, reference = each.save.write_error, each.reference
        if error and found and found[1].error.startswith(error) and reference and reference.held:
            return each
    return None


def _is_skipped(wanted: Contents, evidence: Evidence) -> bool:
    """Whether the FSDP run goes past this save of the reference, and saves nothing in its place."""
    run, progress = evidence.fsdp.whole, wanted.save.progress
    was_cut_there = run.first(Unfinished) and progress >= evidence.history.steps[0]
    if was_cut_there or not (wanted.held and run.finished):
        return False
    for each in evidence.saves:
        is_written = not each.save.write_error and each.save.first.lines == wanted.save.first.lines
        is_in_its_place = each.save.progress == progress
        if is_written or (is_in_its_place and (has_weights(each) or each.save.read_error)):
            return False
    return True


def _first_flawed(evidence: Evidence, *kinds: FlawKind) -> tuple[Contents, list[Flaw]] | None:
    """The first save whose worst flaw is of one of these kinds, with all such flaws."""
    for contents in evidence.saves:
        if (flaws := flaws_of(contents)) and flaws[0].kind in kinds:
            return contents, [flaw for flaw in flaws if flaw.kind in kinds]
    return None


def _names(flaws: Sequence[Flaw]) -> list[str]:
    return list(dict.fromkeys(flaw.name for flaw in flaws))


def _by_step(evidence: Evidence) -> list[list[Contents]]:
    return [list(each) for _, each in groupby(evidence.saves, lambda each: each.save.progress)]


def _elements(weights: Sequence[Weight]) -> int:
    return sum(each.fingerprint.numel for each in weights)


def _how_to_gather(evidence: Evidence) -> str:
    wrapped = evidence.fsdp.first(Wrapped)
    return _GATHER_WITH_ACCELERATE if wrapped and wrapped.by_accelerate else _GATHER


def _when(contents: Contents) -> str:
    return f"Saved{at(contents.save.location)}, after step {contents.save.progress.steps}."


def _diagnosis(
    contents: Contents,
    headline: str,
    detail: str,
    names: Sequence[str] = (),
    *,
    is_error: bool = True,
    fix: str = "",
) -> Diagnosis:
    save = contents.save
    return Diagnosis(
        "saved",
        f"{save.name} {headline}\n{detail}\n{_when(contents)}",
        names,
        explains={"saved"},
        severity="error" if is_error else "warning",
        fix=fix,
        step=save.progress.steps,
        rank=save.ranks[0],
        location=save.location,
    )
