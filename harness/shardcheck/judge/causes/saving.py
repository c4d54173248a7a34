"""Mistakes in what a script saves. See [Note: What a save must hold]."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from shardcheck.data.facts import Wrapped
from shardcheck.data.progress import Unfinished
from shardcheck.judge.agreement import first_split
from shardcheck.judge.cause import Diagnosis, Symptom, cause
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.history import Weight
from shardcheck.judge.phrases import at, ranks_named, subject
from shardcheck.judge.restoring import lost_in_the_run, lost_on_resuming
from shardcheck.judge.saved import Contents, Flaw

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
    for contents, flaws in _flawed(evidence, "other"):
        names = [flaw.name for flaw in flaws]
        symptom = Symptom(
            "saved",
            f"{contents.save.name} holds other values than it does without FSDP\n"
            f"{subject(names, 'is', 'are')} not what the model held then. {_when(contents)}",
            "look for code that builds these tensors from shards, or from a copy of the model.",
            parameters=tuple(names),
            step=contents.save.progress.steps,
            location=contents.save.location,
            is_consequence=True,
        )
        return iter([symptom])
    return iter(()) if any(each.is_vouched_for for each in evidence.saves) else None


def saved_notes(evidence: Evidence) -> Iterator[str]:
    with_weights = [each for each in evidence.saves if each.has_weights or each.save.read_error]
    for contents in [
        each for each in with_weights if each.earlier[1] and not (each.held or each.flaws)
    ][:1]:
        step = contents.earlier[0]
        yield f"{contents.save.name} holds the weights of step {step}. {_when(contents)}"
    is_settled = any(each.is_vouched_for or each.flaws for each in with_weights)
    if with_weights and not (is_settled or any(saved_stale.rule(evidence))):
        contents = with_weights[0]
        if error := contents.save.read_error:
            yield f"{contents.save.name} could not be read back: {error}"
        else:
            yield (
                f"Not all the trained weights were recognised in {contents.save.name}. "
                "It may hold them in another form."
            )


@cause(
    "saved-shard",
    mistake="A rank saves its own shards as if they were the model: DTensors, or FSDP1's flat and "
    "empty views. The file cannot be loaded, and the other ranks' values are in no file.",
    evidence="A saved tensor is one rank's part of a weight, or has another shape than in the "
    "reference's file. A warning if only the optimizer's state is saved that way.",
    fix=_GATHER,
)
def saved_shard(evidence: Evidence) -> Iterator[Diagnosis]:
    for contents, flaws in _flawed(evidence, "shard", "shape"):
        first, names = flaws[0], list(dict.fromkeys(flaw.name for flaw in flaws))
        whose = f"the shards of {ranks_named(contents.save.ranks)}"
        others = f" The same goes for {subject(names[1:])}." if names[1:] else ""
        yield _diagnosis(
            contents,
            "does not hold the trained weights",
            f"It has only {whose}: {first.detail} {first.name}.{others}",
            names,
            fix=_how_to_gather(evidence),
        )
        return
    if lost_in_the_run(evidence) or lost_on_resuming(evidence):
        return
    for contents in [each for each in evidence.saves if each.ranks_without_moments][:1]:
        yield _diagnosis(
            contents,
            "holds only a part of the optimizer's state",
            f"The shards of {ranks_named(contents.ranks_without_moments)} are in no file, so the "
            "job cannot resume from it.",
            is_error=False,
            fix="save get_optimizer_state_dict(model, optimizer, options="
            "StateDictOptions(full_state_dict=True)), called on every rank.",
        )


@cause(
    "saved-stale",
    mistake="What is saved is a copy that does not train: a state dict, or a second model, that "
    "was made before the steps. Without FSDP a state dict follows the weights, and with it not.",
    evidence="The file holds the weights from before the first step. A warning if it holds those "
    "of an earlier step, where the reference's file has the latest.",
    fix="take the state dict from the wrapped model, at the time of each save.",
)
def saved_stale(evidence: Evidence) -> Iterator[Diagnosis]:
    for contents, flaws in _flawed(evidence, "untrained"):
        yield _untrained(contents, [flaw.name for flaw in flaws], is_error=True)
        return
    for together in _by_step(evidence):
        if any(each.recognised or each.flaws for each in together):
            continue
        for contents in together:
            trained = {each.name for each in contents.trained}
            first = {each for found in contents.untrained.values() for each in found}
            stale = [w for w in first if w.name in trained and not w.fingerprint.is_constant]
            if _elements(stale) > sum(each.unknown_elements for each in together):
                names = sorted({each.name for each in stale})
                yield _untrained(contents, names, is_error=not contents.is_cast)
                return
    for contents, flaws in _flawed(evidence, "earlier"):
        yield _diagnosis(
            contents,
            f"holds the weights of step {contents.earlier[0]}",
            "Without FSDP it holds the latest ones. That is right if you keep the best so far.",
            [flaw.name for flaw in flaws],
            is_error=False,
        )


def _untrained(contents: Contents, names: Sequence[str], is_error: bool) -> Diagnosis:
    detail = f"{subject(names, 'is', 'are')} as before the first step."
    return _diagnosis(contents, "holds untrained weights", detail, names, is_error=is_error)


@cause(
    "saved-incomplete",
    mistake="Trained weights are in no file: a filter on names that wrapping has changed drops "
    "them, one stage of a pipeline saves alone, or an adapter is saved without the new head.",
    evidence="The file lacks a weight that the reference's file has, or one that only other ranks "
    "hold. A warning if the saving rank leaves it out with and without FSDP.",
    fix="save every parameter that trains, from the state dict of the whole model.",
)
def saved_incomplete(evidence: Evidence) -> Iterator[Diagnosis]:
    for contents, flaws in _flawed(evidence, "missing"):
        names = [flaw.name for flaw in flaws]
        detail = f"{subject(names, 'is', 'are')} in it without FSDP, and not with it."
        yield _diagnosis(contents, "lacks trained weights", detail, names)
        return
    if any(each.flaws for each in evidence.saves) or first_split(evidence.fsdp):
        return
    steps = [each for each in _by_step(evidence) if any(save.recognised for save in each)]
    gaps = [_in_no_file(together) for together in steps]
    if not (gaps and all(gaps)):
        return
    contents = next(each for each in steps[0] if each.recognised)
    names = list(dict.fromkeys(each.name for each in gaps[0]))
    writers = {rank for each in steps[0] if each.recognised for rank in each.save.ranks}
    if contents.save.first.format == "distributed":
        writers = {
            rank for found in contents.recognised.values() for w in found for rank in w.ranks
        }
    if others := sorted({rank for w in gaps[0] if writers.isdisjoint(w.ranks) for rank in w.ranks}):
        detail = f"No file has {subject(names)}, as trained on {ranks_named(others)}."
        fix = "save every rank's part of the model, under names that no other part has."
        yield _diagnosis(contents, "lacks trained weights", detail, names, fix=fix)
    else:
        detail = f"{subject(names, 'trains, and is', 'train, and are')} in no file."
        yield _diagnosis(contents, "lacks trained weights", detail, names, is_error=False)


def _in_no_file(together: Sequence[Contents]) -> list[Weight]:
    """The trained weights that these saves lack, unless they may be there in another form."""
    found = (each for save in together for weights in save.recognised.values() for each in weights)
    held = {(each.name, each.ranks): each for each in found}
    # A whole second model, such as a critic, need not be kept.
    models = {each.model for each in held.values()}
    trained = (each for each in together[0].trained if each.model in models)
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
    found = []
    for together in _by_step(evidence):
        is_for_resuming = any(each.save.optimizer for each in together)
        for contents in (each for each in together if not each.flaws):
            for key, wrapper in list(contents.wrapper_keys())[:1]:
                detail = f"{key.rpartition('/')[2]} has the wrapper's `{wrapper}` in it."
                is_error = "wrapped_module" in wrapper or not is_for_resuming
                headline = "has keys that the unwrapped model does not load"
                names = [contents.recognised[key][0].name]
                found.append(_diagnosis(contents, headline, detail, names, is_error=is_error))
    yield from sorted(found, key=lambda each: each.severity != "error")[:1]


@cause(
    "save-fails",
    mistake="Saving raises under FSDP, as safetensors does for a DTensor, and the script catches "
    "the error and trains on. Or it writes views of memory that FSDP has freed.",
    evidence="The reference saves its weights at a step at which the FSDP run saves none, or a "
    "file that cannot be read.",
    fix=_GATHER,
)
def save_fails(evidence: Evidence) -> Iterator[Diagnosis]:
    fix = _how_to_gather(evidence)
    for contents in evidence.saves:
        reference = contents.reference
        if "storage" in contents.save.read_error and reference and reference.has_weights:
            detail = f"Loading it raises {contents.save.read_error}"
            yield _diagnosis(contents, "cannot be read", detail, fix=fix)
            return
    run = evidence.fsdp.whole
    written = [each.save for each in evidence.saves if not each.save.write_error]
    for wanted in evidence.saves_of_the_reference if run.finished else ():
        progress, lines = wanted.save.progress, wanted.save.first.lines
        was_cut = run.first(Unfinished) and progress >= evidence.history.steps[0]
        has_failed = [
            e.save for e in evidence.saves if e.save.write_error and e.reference is wanted
        ]
        if was_cut or not wanted.held or any(save.first.lines == lines for save in written):
            continue
        at_that_step = [each for each in evidence.saves if each.save.progress == progress]
        if not any(each.has_weights or each.save.read_error for each in at_that_step):
            if has_failed:
                detail = f"Only with FSDP, the script catches {has_failed[0].write_error}"
            else:
                detail = "Only with FSDP, the script skips this save or hides an error."
                fix = "see what keeps the script from that line: let any exception there through."
            yield _diagnosis(wanted, "is not written", detail, fix=fix)
            return


def _flawed(evidence: Evidence, *kinds: str) -> Iterator[tuple[Contents, list[Flaw]]]:
    """The first save whose worst flaw is of one of these kinds, with all such flaws."""
    for contents in evidence.saves:
        if contents.flaws and contents.flaws[0].kind in kinds:
            yield contents, [flaw for flaw in contents.flaws if flaw.kind in kinds]
            return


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
