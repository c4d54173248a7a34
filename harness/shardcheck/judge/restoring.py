"""Which part of a job's state a load has not brought back."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from shardcheck.data.checkpoints import Loaded, Progress, RatesAhead, TrainingState
from shardcheck.data.facts import Rates
from shardcheck.data.finding import Location
from shardcheck.data.fingerprints import Fingerprint
from shardcheck.data.quantities import counted
from shardcheck.data.state import Copy
from shardcheck.data.trace import Trace
from shardcheck.judge.evidence import Evidence, Resumption
from shardcheck.judge.phrases import listed, ranks_named, subject
from shardcheck.judge.saves.contents import contents_of
from shardcheck.judge.saves.flaws import flaws_of
from shardcheck.judge.saves.history import History

# An optimizer may turn its weights into others to save them, and back, as schedule-free ones do.
_ROUNDING = 1e-6
_HALF_PRECISION = 2.0**-7
# Two draws from one distribution are 1.4 times their norm apart.
_UNRELATED = 1.0

WARNINGS = ("precision", "copy", "data", "forward")
"""The parts that a job may give up on purpose."""

ByRank = Mapping[int, TrainingState]


@dataclass(frozen=True)
class Lost:
    """One part of the state that differs from what was saved."""

    part: Literal["weights", "optimizer", "rate", "precision", "copy", "data", "forward"]
    detail: str
    names: Sequence[str] = ()
    location: Location | None = None


def lost_on_resuming(evidence: Evidence) -> list[Lost]:
    """What the second launch lacks, in the order in which one loss leads to the next."""
    resumption = evidence.resumption
    if not (resumption and resumption.restored and (restored := _first_state(resumption.restored))):
        return []
    history, step = History(resumption.until_saved), resumed_from(resumption)
    lost = list(_lost_since(history, Progress(0, step), restored))
    unbroken = resumption.unbroken or evidence.fsdp
    rates = list(_other_rates(unbroken, resumption.restored, step))
    lost += rates or (_other_rates_ahead(resumption) if step == resumption.after else [])
    if not any(each.part == "weights" for each in lost):
        lost += _other_copies(unbroken, resumption.restored, step)
    if resumption.unbroken:  # A scenario's batches and random streams are restored for it.
        lost += _other_data(unbroken, resumption.restored, step)
        return lost or list(_other_loss(unbroken, resumption.restored, step))
    return lost


def resumed_from(resumption: Resumption) -> int:
    """The step whose weights the second launch has. Its arguments may name an older save."""
    restored = _first_state(resumption.restored) if resumption.restored else None
    history = History(resumption.until_saved)
    steps = [each for each in history.steps if each <= (0, resumption.after) and each.steps]
    found = restored and _step_with_weights_of(restored, history, steps)
    return found.steps if found else resumption.after


def starts_over(resumption: Resumption) -> bool:
    """Whether the second launch loads no more than the first did, and has the first weights."""
    if not (resumption.restored and (restored := _first_state(resumption.restored))):
        return False
    history = History(resumption.until_saved)
    is_untrained = not _other_weights(history, Progress(0, 0), restored, _ROUNDING)
    return bool(resumption.after) and is_untrained and not has_loaded(resumption)


def has_loaded(resumption: Resumption) -> bool:
    """Whether the second launch loads more before its first step than the first did."""
    assert resumption.restored is not None
    first = _loads_before_training(resumption.until_saved)
    return len(_loads_before_training(resumption.restored)) > len(first)


def lost_in_the_run(evidence: Evidence) -> list[Lost]:
    """What a script has lost when it loaded a checkpoint of its own, and trained on."""
    history, job = evidence.history, evidence.job.leader.whole
    if not any(fact.what == "file" for fact in job.of_rank(0, Loaded)):
        return []
    own_files = {
        path: each.save.progress
        for each in contents_of(job, history)
        for path in each.save.files
        if each.held and not flaws_of(each)
    }
    loads: list[Loaded] = []
    for event in job.ranks[0].events:
        if isinstance(event, Loaded):
            loads.append(event)
        elif isinstance(event, TrainingState) and event.point == "restored":
            restored = dict(history.states_at(event.progress, "restored"))
            is_ours = event.progress.model == evidence.model and len(restored) == job.world_size
            if is_ours and (lost := _lost_by_loads(history, restored, loads, own_files)):
                return lost
            loads = []
    return []


def _lost_by_loads(
    history: History, restored: ByRank, loads: Sequence[Loaded], own_files: Mapping[str, Progress]
) -> list[Lost]:
    """The script may have loaded into another model, or changed the weights afterwards."""
    now, places = restored[0].progress, {each.what: each.location for each in loads}
    if "file" not in places:
        return []
    steps = [each for each in history.steps if each.steps and each <= now]
    alike = [each for each in steps if not _other_weights(history, each, restored, _ROUNDING)]
    if alike and "optimizer" in places:
        found = [_other_moments(history, each, restored, _HALF_PRECISION) for each in alike]
        # An optimizer without any moments is left to `BlankOptimizer`.
        has_moments = any(any(state.optimizer.values()) for state in restored.values())
        if all(found) and has_moments:
            return [_moments_lost(found[0], restored, places["optimizer"])]
    sources = [own_files[each.path] for each in loads if each.path in own_files]
    if alike or not (sources and "module" in places):
        return []
    source = sources[-1]
    trained = history.trained_at(source, "update")
    shapes = {name: part.shape for name, part in restored[0].weights.items()}
    if not trained or any(shapes.get(each.name) != each.fingerprint.shape for each in trained):
        return []
    ranks = _other_weights(history, source, restored, _ROUNDING, only_trainable=True)
    if _is_rounded(history, source, restored):
        return []
    # A head that is drawn again differs on all its ranks, and noise that is added stays small.
    is_uneven = any(set(ranks[name]) != _holders(name, restored) for name in ranks)
    is_all_lost = all(each.name in ranks for each in trained) and _are_new(
        history, restored, source
    )
    return [_weights_lost(ranks, restored, places["module"])] if is_uneven or is_all_lost else []


def _are_new(history: History, restored: ByRank, source: Progress) -> bool:
    """Whether they are the first weights again, or mostly unrelated to the saved ones."""
    if not _other_weights(history, Progress(source.model, 0), restored, _ROUNDING, True):
        return True
    trained = {each.name: each.fingerprint for each in history.trained_at(source, "update")}
    far = _other_weights(history, source, restored, _UNRELATED, only_trainable=True)
    return len(far.keys() & trained.keys()) > len(trained) / 2


def _lost_since(history: History, saved: Progress, restored: ByRank) -> Iterator[Lost]:
    weights = _other_weights(history, saved, restored, _ROUNDING)
    if weights and not _is_rounded(history, saved, restored):
        yield _weights_lost(weights, restored)
    elif weights:
        detail = f"{subject(weights, 'comes', 'come')} back rounded to 16 bits."
        yield Lost("precision", detail, list(weights))
    if moments := _other_moments(history, saved, restored, _HALF_PRECISION):
        yield _moments_lost(moments, restored)
    elif moments := _other_moments(history, saved, restored, _ROUNDING):
        yield Lost("precision", "The optimizer's state comes back rounded to 16 bits.")


def _is_rounded(history: History, saved: Progress, restored: ByRank) -> bool:
    """A few steps may move a weight less than rounding does, so closeness is not enough."""
    names = _other_weights(history, saved, restored, _ROUNDING)
    values = (
        v for s in restored.values() for n in names if n in s.weights for v in s.weights[n].values
    )
    has_few_bits = all((math.frexp(value)[0] * 2**11).is_integer() for value in values)
    return has_few_bits and not _other_weights(history, saved, restored, _HALF_PRECISION)


def _weights_lost(
    ranks: Mapping[str, list[int]], restored: ByRank, location: Location | None = None
) -> Lost:
    where = _where(ranks, restored)
    detail = f"{subject(ranks, 'is', 'are')} not restored{where}."
    return Lost("weights", detail, list(ranks), location)


def _moments_lost(
    found: Mapping[str, tuple[list[int], list[str]]],
    restored: ByRank,
    location: Location | None = None,
) -> Lost:
    keys = dict.fromkeys(key for _, keys in found.values() for key in keys)
    where = _where({name: ranks for name, (ranks, _) in found.items()}, restored)
    detail = f"{subject(found, 'has', 'have')} another {listed(keys)} than was saved{where}."
    return Lost("optimizer", detail, list(found), location)


def _where(ranks: Mapping[str, list[int]], restored: ByRank) -> str:
    affected = sorted({rank for each in ranks.values() for rank in each})
    return f" on {ranks_named(affected)}" if len(affected) < len(restored) else ""


def _holders(name: str, states: ByRank) -> set[int]:
    return {r for r, each in states.items() if name in each.weights and each.weights[name].numel}


def _step_with_weights_of(
    restored: ByRank, history: History, steps: Sequence[Progress]
) -> Progress | None:
    for tolerance in (0.0, _ROUNDING):
        for step in steps:
            if not _other_weights(history, step, restored, tolerance, only_trainable=True):
                return step
    return None


def _other_weights(
    history: History,
    step: Progress,
    restored: ByRank,
    tolerance: float,
    only_trainable: bool = False,
) -> dict[str, list[int]]:
    """For each weight that differs from what it was after that step, the ranks on which it does."""
    versions: dict[tuple[int, str], list[Fingerprint]] = {}
    for rank, state in history.saved_states(step):
        for name, part in state.weights.items():
            versions.setdefault((rank, name), []).append(part)
    found: dict[str, list[int]] = {}
    for rank, state in restored.items():
        for name, part in state.weights.items():
            before = versions.get((rank, name))
            if name not in state.trainable and (before is None or only_trainable):
                continue
            if not any(_is_same(part, each, tolerance) for each in before or ()):
                found.setdefault(name, []).append(rank)
    return found


def _is_same(ours: Fingerprint, theirs: Fingerprint, tolerance: float) -> bool:
    is_identical = (ours.digest, ours.packed) == (theirs.digest, theirs.packed)
    if is_identical and not math.isfinite(ours.squares):  # Packed bytes may read as NaN.
        return True
    return ours.is_close(theirs, tolerance) and (is_identical or tolerance > 0)


def _other_moments(
    history: History, step: Progress, restored: ByRank, tolerance: float
) -> dict[str, tuple[list[int], list[str]]]:
    """For each parameter whose optimizer state differs, on which ranks and in which entries."""
    found: dict[str, tuple[list[int], list[str]]] = {}
    for rank, saved in dict(history.saved_states(step)).items():
        for name, entries in restored[rank].optimizer.items():
            before = saved.optimizer.get(name, {})
            # Loading may give blank state to a parameter that has never had a gradient.
            keys = [k for k in before if not _is_close(entries.get(k, b""), before[k], tolerance)]
            if keys:
                ranks, all_keys = found.setdefault(name, ([], []))
                ranks.append(rank)
                all_keys += keys
    return found


def _is_close(ours: bytes, theirs: bytes, tolerance: float) -> bool:
    left, right = array("d", ours), array("d", theirs)
    if ours == theirs or len(left) != len(right):
        return ours == theirs
    return math.dist(left, right) <= tolerance * math.hypot(*right)


def _other_rates(unbroken: Trace, restored: Trace, step: int) -> Iterator[Lost]:
    wanted: dict[tuple[int, str], float] = {}
    for fact in unbroken.of_rank(0, Rates):
        wanted.update(((fact.step, name), rate) for name, rate in fact.by_name.items())
    for fact in restored.of_rank(0, Rates):
        for name, rate in fact.by_name.items():
            if not math.isclose(
                rate, before := wanted.get((step + fact.step, name), rate), rel_tol=_ROUNDING
            ):
                yield Lost(
                    "rate", f"At step {step + fact.step} it is {rate:.6g}, not {before:.6g}."
                )
                return


def _other_rates_ahead(resumption: Resumption) -> Iterator[Lost]:
    """A schedule that has started again may give the right rate until its next milestone."""
    wanted = resumption.until_saved.of_rank(0, RatesAhead)
    got = resumption.restored.first(RatesAhead) if resumption.restored else None
    if not (wanted and got) or len(wanted[-1].rates) != len(got.rates):
        return
    for theirs, ours in zip(wanted[-1].rates, got.rates, strict=True):
        for calls, (before, rate) in enumerate(zip(theirs, ours, strict=False), start=1):
            if not math.isclose(rate, before, rel_tol=_ROUNDING, abs_tol=1e-15):
                when = f"After {counted(calls, 'more call')} of the scheduler"
                yield Lost("rate", f"{when} it will be {rate:.6g}, not {before:.6g}.")
                return


def _other_copies(unbroken: Trace, restored: Trace, step: int) -> Iterator[Lost]:
    """A moving average: a copy that changes in each step, and starts from other values."""
    seen = {(each.holder, each.step): each for each in unbroken.of_rank(0, Copy)}
    for copy in (each for each in restored.of_rank(0, Copy) if each.step == 0):
        around = [seen.get((copy.holder, step + offset)) for offset in (-1, 0, 1)]
        parts = [each.parts for each in around if each and each.is_recognised and not each.is_new]
        if len(parts) < len(around) or parts[0] == parts[1] or parts[1] == parts[2]:
            continue
        pairs = ((part, parts[1].get(name)) for name, part in copy.parts.items())
        if any(saved and not _is_same(part, saved, _ROUNDING) for part, saved in pairs):
            yield Lost("copy", f"`{copy.holder}` is not what it was after step {step}.")
            return


def _other_data(unbroken: Trace, restored: Trace, step: int) -> Iterator[Lost]:
    pairs = zip(unbroken.steps[step:], restored.steps, strict=False)
    for number, (wanted, got) in enumerate(pairs, start=step + 1):
        inputs = [each.inputs for each in got]
        if inputs != [each.inputs for each in wanted]:
            seen = ([each.inputs for each in ranks] for ranks in unbroken.steps[:step])
            again = next((n for n, each in enumerate(seen, start=1) if each == inputs), None)
            what = f"the batches of step {again} again" if again else "other inputs"
            yield Lost("data", f"Step {number} gets {what}.")
            return


def _other_loss(unbroken: Trace, restored: Trace, step: int) -> Iterator[Lost]:
    """With equal weights and inputs, that is down to dropout masks, labels or buffers."""
    for wanted, got in zip(unbroken.losses[step:], restored.losses[:1], strict=False):
        if not math.isclose(wanted, got, rel_tol=_ROUNDING):
            detail = f"From the same weights and inputs, step {step + 1} has a loss of {got:.7g}"
            yield Lost("forward", f"{detail}, not {wanted:.7g}.")


def _first_state(trace: Trace) -> ByRank | None:
    states = dict(History(trace).states_at(Progress(0, 0), "restored"))
    return states if len(states) == trace.world_size else None


def _loads_before_training(trace: Trace) -> list[Loaded]:
    loads = []
    for event in trace.ranks[0].events:
        if isinstance(event, TrainingState) and event.point == "restored":
            break
        if isinstance(event, Loaded):
            loads.append(event)
    return loads
