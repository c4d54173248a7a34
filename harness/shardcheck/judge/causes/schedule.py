"""Mistakes in the learning rates of a job, and in the clearing of its gradients."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from shardcheck.data.facts import Rates
from shardcheck.data.progress import RanDry
from shardcheck.data.schedule import Forecast, RatesSent, SchedulerStepped, Uncleared
from shardcheck.data.trace import Trace
from shardcheck.judge.cause import TRAINING, UPDATES, Diagnosis, cause
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.peers import Peers
from shardcheck.judge.phrases import at, listed, subject

Curve = Sequence[tuple[int, float]]
"""Steps in their order, each with its rate."""

# Numbers that the ranks compute alike differ by less than this fraction.
_SAME = 1e-6
# A rate is spent below this fraction of its peak. Three cuts by 10 are an ordinary schedule.
_SPENT = 5e-5
# A schedule may well be spent in its last steps, but not for this share and this number of them.
_IDLE_SHARE, _IDLE_STEPS = 0.25, 3
_FOR_EACH_RANK = (
    "size the schedule by the calls of scheduler.step(), or step it once. A scheduler that went "
    "through accelerator.prepare steps once for each rank."
)


def has_rates(evidence: Evidence) -> bool:
    """Whether the `schedule` check has anything to look at."""
    return evidence.fsdp.whole.first(Rates) is not None


@cause(
    "uneven-rates",
    mistake="The ranks use different learning rates, as when the scheduler steps on rank 0 only, "
    "or on each rank's own loss. Each shard of a weight then trains at its own rate. A warning "
    "while the rates have yet to differ.",
    evidence="In some step a parameter's rate differs between the ranks that hold it, or these "
    "ranks do not make the same calls of their schedulers.",
    fix="step the scheduler on every rank, with the same arguments.",
)
def uneven_rates(evidence: Evidence) -> Iterator[Diagnosis]:
    peers = Peers(evidence)
    calls = _uneven_calls(evidence, peers)
    if found := _first_uneven_rates(evidence, peers):
        step, by_name = found
        name, by_rank = next(iter(by_name.items()))
        ranks = {rate: rank for rank, rate in reversed(by_rank.items())}
        rates = (f"{by_rank[rank]:.6g} on rank {rank}" for rank in sorted(ranks.values()))
        message = f"The ranks use different learning rates\nAt step {step}, {name} has "
        message += f"{listed(rates)}."
        is_compared = step <= len(evidence.fsdp.steps)
        yield Diagnosis(
            "schedule",
            f"{message}\n{calls.message.splitlines()[1]}" if calls else message,
            by_name,
            explains={*UPDATES, "ranks-agree"} if is_compared else (),
            is_local=True,
            fix=calls.fix if calls else "",
            step=step,
            location=calls.location if calls else None,
        )
    elif calls:
        yield calls


def _first_uneven_rates(
    evidence: Evidence, peers: Peers
) -> tuple[int, dict[str, dict[int, float]]] | None:
    """The step, and the rates by rank of each parameter that has several."""
    trace = evidence.fsdp.whole
    by_step: dict[int, dict[int, dict[str, float]]] = defaultdict(dict)
    for rank in range(trace.world_size):
        for fact in trace.of_rank(rank, Rates):
            by_step[fact.step][rank] = {**fact.by_name, **by_step[fact.step].get(rank, {})}
    for step, by_rank in sorted(by_step.items()):
        if all(own == other for own, other in itertools.pairwise(by_rank.values())):
            continue
        uneven = {}
        for rank, own in by_rank.items():
            for name in (each for each in own if each in evidence.with_gradient):
                holders = sorted(peers.holders(rank, name))
                rates = {r: by_rank[r][name] for r in holders if name in by_rank.get(r, ())}
                if _differ(*rates.values()):
                    uneven[name] = rates
        # The rate of an empty shard does no harm by itself.
        used = ([rate for r, rate in uneven[n].items() if not peers.is_empty(r, n)] for n in uneven)
        if any(_differ(*rates) for rates in used) or uneven.keys() & evidence.mismatched("update"):
            return step, uneven
    return None


def _uneven_calls(evidence: Evidence, peers: Peers) -> Diagnosis | None:
    """A warning, if ranks that hold one parameter do not step their schedulers alike."""
    trace = evidence.fsdp.whole
    by_rank = (trace.of_rank(rank, SchedulerStepped) for rank in range(trace.world_size))
    # A scheduler whose optimizer was never seen to step belongs to a model that one rank fits.
    calls = [[call for call in own if call.updates] for own in by_rank]
    if not any(calls):
        return None
    firsts = (trace.of_rank(rank, Rates)[:1] for rank in range(trace.world_size))
    names = [set(facts[0].by_name if facts else ()) for facts in firsts]
    for rank, other in itertools.permutations(range(trace.world_size), 2):
        if not any(other in peers.holders(rank, name) for name in names[rank] & names[other]):
            continue
        for ours, theirs in zip(calls[rank], calls[other], strict=False):
            if ours.argument is None or theirs.argument is None or ours.step != theirs.step:
                continue
            if _differ(ours.argument, theirs.argument):
                return Diagnosis(
                    "schedule",
                    "Each rank steps its scheduler on its own value, so the rates will part\n"
                    f"{ours.kind}{at(ours.location)} is given {ours.argument:.6g} on rank {rank} "
                    f"and {theirs.argument:.6g} on rank {other}.",
                    severity="warning",
                    fix="average the metric over the ranks, and give the scheduler that.",
                    step=ours.step,
                    location=ours.location,
                )
        # A rank may have been stopped before its calls of the last step.
        done = [each for each in calls[rank] if each.step < len(trace.steps)]
        if done and not calls[other] and not trace.first(RatesSent):
            return Diagnosis(
                "schedule",
                "Only some ranks step the scheduler, so the rates will part\n"
                f"{done[0].kind}{at(done[0].location)} steps on rank {rank}, and not on rank "
                f"{other}.",
                severity="warning",
                step=done[0].step,
                location=done[0].location,
            )
    return None


def _differ(*values: float) -> bool:
    if not values or any(map(math.isnan, values)):
        return False
    return not math.isclose(min(values), max(values), rel_tol=_SAME)


@cause(
    "schedule-too-fast",
    mistake="A scheduler is stepped more often than its schedule was sized for: for each "
    "micro-batch, once for each rank by accelerate, or for each batch where it counts epochs. "
    "The rate is spent while training goes on. A warning.",
    evidence="The rate is next to 0 for the last quarter of the job or more, or the schedule ends "
    "after as many calls as the job has steps while each step makes several. For a long job, the "
    "scheduler is run ahead to the end of the script's loops.",
    fix="size the schedule by the calls of scheduler.step() in the whole job, or call it less "
    "often: once for each optimizer step, or for each epoch if it counts epochs.",
)
def schedule_too_fast(evidence: Evidence) -> Iterator[Diagnosis]:
    by_scheduler: dict[int, list[SchedulerStepped]] = defaultdict(list)
    forecasts: dict[int, Forecast] = {}
    used: dict[int, float] = {}
    has_run_dry = False
    for event in evidence.fsdp.whole.ranks[0].events:
        if isinstance(event, SchedulerStepped) and not has_run_dry:
            by_scheduler[event.scheduler].append(event)
        elif isinstance(event, Forecast):
            forecasts[event.scheduler] = event
        elif isinstance(event, Rates) and not has_run_dry:
            used[event.step] = max(used.get(event.step, 0.0), *event.by_name.values())
        # Winding down shortens the epochs, which hurries a rate that goes by the epoch.
        has_run_dry |= isinstance(event, RanDry) and event.is_training
    for number, calls in by_scheduler.items():
        pace = _pace(calls)
        if pace and (how := _how_spent(calls, pace, forecasts.get(number))):
            times = "once" if pace == 1 else f"{pace} times"
            first = calls[0]
            yield Diagnosis(
                "schedule",
                f"{how}\n{first.kind}{at(first.location)} advances {times} in each step.",
                severity="warning",
                fix=_FOR_EACH_RANK if pace == evidence.fsdp.world_size > 1 else "",
                location=first.location,
            )
            return
    if not any(map(_pace, by_scheduler.values())) and (step := _spent_from(sorted(used.items()))):
        yield Diagnosis(
            "schedule",
            f"The learning rate is spent from step {step} on, while training goes on\n"
            f"It is {used[max(used)]:.3g} at step {max(used)}, from {max(used.values()):.3g}.",
            severity="warning",
            fix="compute the rate from the number of optimizer steps, over the job's whole length.",
        )


def _pace(calls: Sequence[SchedulerStepped]) -> int:
    """The usual number of calls between its optimizer's steps. 0 unless there always is one."""
    counts = Counter(call.updates for call in calls)
    between = [counts[update] for update in range(max(calls[0].updates, 1), calls[-1].updates)]
    return statistics.mode(between) if between and all(between) else 0


def _how_spent(calls: Sequence[SchedulerStepped], pace: int, ahead: Forecast | None) -> str | None:
    """The headline, if the schedule ends long before the job."""
    steps = calls[-1].updates
    seen = list({call.updates + 1: call.rate for call in calls if call.updates < steps}.items())
    coming = [point for point in ahead.rates if point[0] > steps] if ahead else []
    curve = [*seen, *coming]
    if (step := _spent_from(seen)) and _spent_from(curve):
        return f"The learning rate is spent from step {step} on, while training goes on"
    if ahead:
        total = ahead.length.steps
        if not ahead.length.may_end_sooner:
            steps = max(steps, total)
            if step := _spent_from(curve):
                return f"The learning rate will be spent by step {step} of {total}"
        if pace > 1 and _ends_near(curve, total / pace):
            return f"The schedule will end at step {round(total / pace)} of {total}"
    half_period = calls[0].half_period if calls[0].argument is None else None
    step = math.ceil(half_period / pace) if half_period else _bounces_at(seen)
    if step and 2 * step <= steps + 1:
        return f"The cosine schedule ends at step {step}, and climbs again"
    return None


def _bounces_at(curve: Curve) -> int | None:
    """The step after which the rate touches 0 as a cosine does, and rises the way it came."""
    rates = [rate for _, rate in curve]
    for index in range(2, len(rates) - 2):
        far, near, bottom, *after = rates[index - 2 : index + 3]
        is_mirrored = not (_differ(near, after[0]) or _differ(far, after[1]))
        if is_mirrored and abs(bottom) < _SPENT * near and 3 * near < far <= 4 * near:
            return curve[index][0] - 1
    return None


def _spent_from(curve: Curve) -> int | None:
    """The step from which the rate stays spent, if that is long before the curve's end."""
    peak = max((rate for _, rate in curve), default=0.0)
    idle = list(itertools.takewhile(lambda point: point[1] < _SPENT * peak, reversed(curve)))
    if peak <= 0 or not idle:
        return None
    first, last = idle[-1][0], idle[0][0]
    return first if last - first + 1 >= max(_IDLE_STEPS, _IDLE_SHARE * last) else None


def _ends_near(curve: Curve, step: float) -> bool:
    """Whether the rate glides down until about this step, and neither falls nor restarts then."""
    rates = [rate for _, rate in curve]
    peak = end = rates.index(max(rates))
    while end + 1 < len(rates) and rates[end + 1] < rates[end]:
        end += 1
    if end - peak < _IDLE_STEPS or end + 1 == len(rates):
        return False
    restarts = rates[end + 1] - rates[end] > (rates[peak] - rates[end]) / 2
    spacing = curve[end + 1][0] - curve[end][0]
    return not restarts and abs(curve[end][0] - 1 - step) <= spacing


@cause(
    "uncleared-gradients",
    mistake="Nothing clears the gradients after a step, so each update applies the sum of all "
    "gradients so far. A warning, unless they are cleared without FSDP.",
    evidence="Between most updates of a parameter, no backward finds its gradient empty.",
    fix="call zero_grad() after each step, on every optimizer or on the model.",
)
def uncleared_gradients(evidence: Evidence) -> Iterator[Diagnosis]:
    ranks = range(evidence.fsdp.world_size)
    found = set().union(*(_never_cleared(evidence.fsdp, rank) for rank in ranks))
    if not (names := [name for name in evidence.layout.parameters if name in found]):
        return
    message = f"The gradient of {subject(names)} is not cleared between steps\n"
    first = evidence.divergence
    is_only_under_fsdp = not any(_never_cleared(evidence.reference, rank) & found for rank in ranks)
    if first and first.point == "backward" and found >= set(first.names) and is_only_under_fsdp:
        yield Diagnosis(
            "gradients-match",
            f"{message}Without FSDP it is. Between forward and backward a module may hold its "
            "gathered weights, so that its zero_grad() misses the shards.",
            names,
            explains=TRAINING,
            fix="call the optimizer's zero_grad(), or clear the gradients before the forward pass.",
            step=first.step,
        )
    else:
        message += "Each backward adds to the gradient that the last update has already applied."
        yield Diagnosis("schedule", message, names, severity="warning")


def _never_cleared(trace: Trace, rank: int) -> set[str]:
    """Updates count, not steps: a GAN's step for one model leaves gradients in the other."""
    kept = {fact.step: fact.names for fact in trace.of_rank(rank, Uncleared)}
    updates, repeats = Counter[str](), Counter[str]()
    applied: set[str] = set()  # Those whose gradient has been used, and not cleared since.
    for number, ranks in enumerate(trace.steps if kept else (), start=1):
        applied &= kept.get(number, frozenset())
        moved = {name for name, distance in ranks[rank].moved.items() if distance}
        updates.update(moved)
        repeats.update(moved & applied)
        applied |= moved
    return {name for name, count in repeats.items() if 2 * count >= updates[name]}
