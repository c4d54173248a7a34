"""Walks the two runs' trails in order, to the first value that differs."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from shardcheck.data.finding import Location, Stage
from shardcheck.data.trace import Comparison
from shardcheck.data.trail import (
    OptimizerState,
    Sketch,
    StoredWeights,
    UnreducedGradients,
    Use,
    Value,
)
from shardcheck.judge.evidence import Evidence, Mismatch
from shardcheck.judge.origin.stretches import Stretch, distances, only, stretches_of
from shardcheck.judge.origin.wording import (
    describe_difference,
    describe_module,
    describe_use,
    describe_value,
    describe_writes,
)
from shardcheck.judge.phrases import at, subject

# The optimizer's state sums up gradients that the reference has taken over, so it is all but equal.
_STATE_ROUNDINGS = 8


@dataclass(frozen=True)
class Origin:
    """The first wrong value."""

    stage: Stage | None
    names: Sequence[str]
    """The FQNs of the parameters or buffers, or the path of the module."""
    lines: Sequence[str]
    location: Location | None
    headline: str = ""
    """For a value that comes before the one in which the check saw the difference."""
    lost_writes: Sequence[Use] = ()
    """Writes that changed the reference's weights, and went past FSDP's shards."""


def first_difference(trail: Evidence, step: int) -> Origin | None:
    """`step` is the one in which the check saw the runs, or their ranks, differ."""
    divergence = trail.whole.divergence
    search = _Search(trail, divergence if divergence and divergence.step == step else None)
    for stretch in stretches_of(trail):
        if stretch.step == step:
            if search.has_passed_the_divergence(stretch):
                break
            if origin := search.look_at(stretch):
                return origin
        search.earlier.append(stretch)
    return search.after_autograd()


def first_nan(trail: Evidence) -> Origin | None:
    """For a fault that both runs have."""
    for stretch in stretches_of(trail):
        for events in stretch.ours:
            for value in only(Value, events):
                if names := [name for name, each in value.sketches.items() if each and each.nans]:
                    stage, names, what = describe_value(value, names)
                    line = f"The first NaN is in {what}{at(value.location)}."
                    return Origin(stage, names, [line], value.location)
            for gradients in only(UnreducedGradients, events):
                if names := [name for name, each in gradients.sketches.items() if each.nans]:
                    line = f"No module's output is NaN. Backward first gives one to {names[0]}."
                    return Origin("backward", names, [line], None)
    return None


def initialisers(trail: Evidence, names: Sequence[str]) -> Origin:
    uses = [
        use for each in stretches_of(trail) for use in each.uses("initialises", names=names[:1])
    ]
    lines = [f"The last write to {names[0]} is by {describe_writes(uses)}."] if uses else []
    return Origin("first-weights", names, lines, uses[0].location if uses else None)


class _Search:
    def __init__(self, trail: Evidence, divergence: Mismatch | None) -> None:
        self._trail, self._divergence = trail, divergence
        self.earlier: list[Stretch] = []

    def has_passed_the_divergence(self, stretch: Stretch) -> bool:
        """Whatever differs from there on may merely follow from it."""
        first = self._divergence
        return first is not None and any(
            (each.step, each.point) == (first.step, first.point)
            and first.differences.items() <= each.differences.items()
            for each in only(Comparison, stretch.theirs[0])
        )

    def look_at(self, stretch: Stretch) -> Origin | None:
        return (
            self._in_forward(stretch)
            or self._in_stored_weights(stretch)
            or self._in_backward(stretch)
            or self._in_optimizer_state(stretch)
        )

    # The forward pass.

    def _in_forward(self, stretch: Stretch) -> Origin | None:
        for _, ours, theirs in sorted(stretch.pairs(Value), key=lambda pair: pair[0]):
            if (ours.kind, ours.module) != (theirs.kind, theirs.module):
                line = f"With FSDP {describe_module(ours.module)} runs next, and without it "
                line += f"{describe_module(theirs.module)}."
                headline = "The forward pass takes another path with FSDP"
                return Origin("output", [ours.module], [line], ours.location, headline)
            common = (name for name in ours.sketches if name in theirs.sketches)
            if names := [n for n in common if _differ(ours.sketches[n], theirs.sketches[n])]:
                if ours.kind == "weight":
                    return self._gathered(ours, theirs, names)
                return self._activation(stretch, ours, theirs, names)
        return None

    def _activation(self, stretch: Stretch, ours: Value, theirs: Value, keys: list[str]) -> Origin:
        stage, names, what = describe_value(ours, keys)
        how = describe_difference(ours.sketches[keys[0]], theirs.sketches[keys[0]])
        lines = [f"{how}{at(ours.location)}. Every value before it is right."]
        lines += self._in_which_model(ours)
        shards = [
            use for each in self._since_the_update(stretch) for use in _shard_uses(each, ours)
        ]
        location = shards[-1].location if shards else ours.location
        headline = f"The first wrong value is {what}, at step {stretch.step}"
        return Origin(stage, names, [*lines, *map(describe_use, shards[-1:])], location, headline)

    def _gathered(self, ours: Value, theirs: Value, names: list[str]) -> Origin:
        used, wanted = ours.sketches[names[0]], theirs.sketches[names[0]]
        headline = f"The forward pass computes with wrong values of {subject(names)}"
        how, module = describe_difference(used, wanted), describe_module(ours.module)
        lines = [f"{how} as {module} is called{at(ours.location)}."]
        lines += self._in_which_model(ours)
        if used and wanted and used.shape == wanted.shape:
            lines.append("The shards are right, so it is the gathered copy that is wrong.")
        # Backward reshards every unit that it reaches, so only a later pass can be the source.
        reached = [i for i, each in enumerate(self.earlier) if _reaches(each, names[0])]
        for index in range(max(reached, default=0) + 1, len(self.earlier)):
            values = only(Value, self.earlier[index].ours[0])
            if used and any(each.sketches.get(names[0]) == used for each in values):
                return self._stale(ours, names, index)
        return Origin("gathered-weights", names, lines, ours.location, headline)

    def _stale(self, ours: Value, names: list[str], since: int) -> Origin:
        """`since` is the stretch in which a forward pass first computed with the same values."""
        call = self.earlier[since - 1].end
        gathered_at = call.location if call else None
        writes = [use for each in self.earlier[since:] for use in each.uses("writes", names=names)]
        writes = [use for use in writes if use.role == "weight"]
        changed = f" by {describe_writes(writes[-1:])}" if writes else ""
        lines = [
            f"They are still those that were gathered for an earlier call{at(gathered_at)}. "
            f"The shards have since been changed{changed}.",
            *self._in_which_model(ours),
        ]
        headline = f"The forward pass computes with stale values of {subject(names)}"
        location = gathered_at or ours.location
        return Origin("gathered-weights", names, lines, location, headline)

    def _in_which_model(self, value: Value) -> Iterator[str]:
        call = self.earlier[-1].end if self.earlier else None
        if call and call.boundary == "forward" and call.location:
            if not call.is_training:
                yield f"This is in the model that is evaluated{at(call.location)}."
            elif call.location != value.location:
                yield f"This is in the model that is called{at(call.location)}."

    # The weights as the optimizer holds them.

    def _in_stored_weights(self, stretch: Stretch) -> Origin | None:
        names = list(self._wrong_weights(stretch))
        if not names:
            return None
        writes = stretch.uses("writes", "rebinds", names=names)
        writes = [use for use in writes if use.role in ("weight", "gathered weight")]
        reduced = _last_reduction(self._since_the_update(stretch), names)
        if stretch.ends_at == "after update":
            lines = ["It is wrong as soon as the optimizer's step returns."]
            lines += self._other_settings(names)
            lines += map(describe_use, reduced)
            places = (each.location for each in (*reduced, *writes, stretch.end) if each)
            return Origin("update", names, lines, next(filter(None, places), None))
        headline = ""
        if not (self._divergence and self._divergence.point == "update"):
            headline = f"A write outside the optimizer makes {subject(names)} wrong"
        by = f" by {describe_writes(writes)}" if writes else ""
        lines = [f"The weight is right until it is written{by}, outside the optimizer."]
        if not writes:
            lines = ["The weight goes wrong outside the optimizer, and no operator writes to it."]
        location = (reduced or writes)[-1].location if writes else None
        lost = self._lost(stretch, names)
        lines += map(describe_use, reduced)
        return Origin("weight-write", names, lines, location, headline, lost_writes=lost)

    def _wrong_weights(self, stretch: Stretch) -> Iterator[str]:
        found = stretch.weight_distances()
        if self._divergence and self._divergence.point == "update":
            # A wrong update may be far smaller than the rounding of a sum over the whole weight.
            for name, difference in self._divergence.differences.items():
                if name in found and found[name][0] >= difference.distance / 4:
                    yield name
            return
        for name, (distance, reference) in found.items():
            if distance > reference.noise * reference.norm:
                yield name

    def _lost(self, stretch: Stretch, names: Collection[str]) -> list[Use]:
        """The FSDP run's writes, if they all went to something else than the shards."""
        ends = (only(StoredWeights, chain(*each.ours)) for each in (*self.earlier[-1:], stretch))
        held = [[rank.shards.get(name) for rank in end for name in names] for end in ends]
        if len(held) < 2 or held[0] != held[1]:
            return []
        ours = [use for use in only(Use, chain(*stretch.ours)) if set(use.names) & set(names)]
        writes = [use for use in ours if use.action in ("writes", "rebinds")]
        return [use for use in writes if use.action == "rebinds" or use.role == "gathered weight"]

    def _since_the_update(self, stretch: Stretch) -> list[Stretch]:
        updates = [i for i, each in enumerate(self.earlier) if each.ends_at == "after update"]
        return [*self.earlier[max(updates, default=-1) + 1 :], stretch]

    # The optimizer.

    def _in_optimizer_state(self, stretch: Stretch) -> Origin | None:
        theirs = next(only(OptimizerState, stretch.theirs[0]), None)
        if not (theirs and self._divergence and self._divergence.point == "update"):
            return None
        ours = list(only(OptimizerState, chain(*stretch.ours)))
        wrong: dict[str, str] = {}
        for name in self._divergence.names:
            held = [each.tensors[name] for each in ours if name in each.tensors]
            for key, (gap, whole) in distances(held, theirs.tensors.get(name, {})).items():
                if gap > _STATE_ROUNDINGS * whole.noise * whole.norm:
                    wrong.setdefault(name, key)
            if held and theirs.tensors.get(name) and not any(held):
                wrong.setdefault(name, "state")
        if not wrong:
            return None
        name, key = next(iter(wrong.items()))
        outside = (each for each in (*self.earlier, stretch) if each.ends_at != "after update")
        uses = (use for each in outside for use in each.uses("writes", names=wrong))
        writes = [use for use in uses if use.role == "optimizer state"]
        lines = [f"The optimizer's {key} of {name} is wrong already before this step."]
        if writes:
            lines.append(f"It was written by {describe_writes(writes)}.")
        return Origin("optimizer-state", list(wrong), lines, writes[0].location if writes else None)

    def _other_settings(self, names: Sequence[str]) -> Iterator[str]:
        if not (last := self.earlier[-1:]):
            return
        theirs = next(only(OptimizerState, last[0].theirs[0]), None)
        name, holders = names[0], 0
        wanted = theirs.numbers.get(name, {}) if theirs else {}
        for rank, events in enumerate(last[0].ours):
            for numbers in (each.numbers.get(name, {}) for each in only(OptimizerState, events)):
                holders += bool(numbers)
                if key := next((k for k in wanted if numbers.get(k, wanted[k]) != wanted[k]), None):
                    yield (
                        f"On rank {rank} {name} has {key}={numbers[key]}, and on the reference's "
                        f"first rank {wanted[key]}."
                    )
                    return
        if wanted and not holders:
            yield f"With FSDP, this optimizer does not hold {name}."

    # The gradients.

    def _in_backward(self, stretch: Stretch) -> Origin | None:
        first = self._divergence
        if not (first and first.is_of_gradients):
            # A term that has no gradient, or the right one, shows only in the loss.
            is_of_loss = stretch.ends_at == "backward" and self._losses_differ(stretch.step)
            return self._before_reduction(stretch, [], is_missing=False) if is_of_loss else None
        for _, ours, theirs in stretch.pairs(UnreducedGradients):
            # Backward runs from the loss to the inputs, and so does the reference's order.
            names = [n for n in theirs.sketches if _is_wrong_gradient(n, ours, theirs)]
            names += [n for n in ours.sketches if n not in theirs.sketches]
            if names := [name for name in names if name in first.differences]:
                return self._before_reduction(
                    stretch, names, is_missing=names[0] not in ours.sketches
                )
        return None

    def _before_reduction(self, stretch: Stretch, names: list[str], is_missing: bool) -> Origin:
        shards = [use for each in self._since_the_update(stretch) for use in _shard_uses(each)][-1:]
        location = shards[0].location if shards else None
        if self._losses_differ(stretch.step):
            lines = ["Every module's output is right, so the loss's own code goes wrong."]
            headline = f"The first wrong value is the loss, at step {stretch.step}"
            named = shards[0].names if shards else names
            return Origin("loss", named, [*lines, *map(describe_use, shards)], location, headline)
        what = "gives no gradient to" if is_missing else "first goes wrong at"
        lines = [f"The forward pass is right. Before any reduction, backward {what} {names[0]}."]
        return Origin("backward", names, [*lines, *map(describe_use, shards)], location)

    def _losses_differ(self, step: int) -> bool:
        ours, theirs = self._trail.leader.whole.steps, self._trail.reference.whole.steps
        pairs = zip(*(run[step - 1] for run in (ours, theirs) if step <= len(run)), strict=False)
        return any(
            not math.isclose(pair[0].loss, pair[-1].loss, rel_tol=pair[0].loss_noise)
            for pair in pairs
            if math.isfinite(pair[0].loss) or math.isfinite(pair[-1].loss)
        )

    def after_autograd(self) -> Origin | None:
        """Each rank's own gradient was right, and the one that the check compared is not."""
        first = self._divergence
        if not (first and first.is_of_gradients and self.earlier):
            return None
        stretch, names = self.earlier[-1], first.names
        if not any(_reaches(each, name) for each in self.earlier for name in names):
            return None
        uses = stretch.uses("writes", "rebinds", names=names) if first.point == "step" else []
        writes = [use for use in uses if use.role == "gradient"]
        if writes and not self._was_wrong_after_backward(first):
            reduced = _last_reduction([stretch], names)
            lines = [
                f"It is right after backward, and is then written by {describe_writes(writes)}."
            ]
            lines += map(describe_use, reduced)
            return Origin("gradient-write", names, lines, (reduced or writes)[-1].location)
        lines = [
            "Each rank's own gradient is right. It goes wrong in the reduction over the ranks."
        ]
        return Origin("reduction", names, lines, None)

    def _was_wrong_after_backward(self, first: Mismatch) -> bool:
        """The check lets that pass outside the units, as the program may yet average there."""
        points = (c for c in self._trail.whole.comparisons if c.step == first.step)
        found = [
            each.differences.get(first.names[0]) for each in points if each.point == "backward"
        ]
        return any(each and not each.is_noise for each in found[-1:])


def _differ(ours: Sketch | None, theirs: Sketch | None) -> bool:
    return theirs is not None and (ours is None or ours.differs(theirs))


def _reaches(stretch: Stretch, name: str) -> bool:
    """Whether a backward in it gives this parameter a gradient."""
    return any(name in each.sketches for each in only(UnreducedGradients, stretch.ours[0]))


def _is_wrong_gradient(name: str, ours: UnreducedGradients, theirs: UnreducedGradients) -> bool:
    reference = theirs.sketches[name]
    return bool(reference.norm) and _differ(ours.sketches.get(name), reference)


def _last_reduction(stretches: Sequence[Stretch], names: Collection[str]) -> list[Use]:
    """Of these parameters' shards, before the last write to them. Most others are only logged."""
    for rank in range(len(stretches[0].ours)):
        uses = only(Use, chain.from_iterable(each.ours[rank] for each in stretches))
        last: list[Use] = []
        found = last
        for use in (each for each in uses if not set(each.names).isdisjoint(names)):
            if use.action == "reduces":
                last = [use]
            elif use.action in ("writes", "rebinds"):
                found = last
        if found:
            return found
    return []


def _shard_uses(stretch: Stretch, until: Value | None = None) -> Iterator[Use]:
    """Where the FSDP run computes with a shard, up to a value."""
    events = next((each for each in stretch.ours if any(e is until for e in each)), stretch.ours[0])
    for event in events:
        if event is until:
            return
        is_shard = isinstance(event, Use) and event.role != "gathered weight"
        if is_shard and isinstance(event, Use) and event.action in ("reads", "reduces"):
            yield event
