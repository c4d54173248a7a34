"""What is wrong with the tensors of one save. See [Note: What a save must hold]."""

import functools
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from shardcheck.data.fingerprints import Fingerprint
from shardcheck.judge.saves.contents import Contents, last_key
from shardcheck.judge.saves.history import Weight

# The runs are equal after each step, and a save comes at most one update's rounding later.
_CLOSE = 1e-3
_FP32_EPSILON = 2.0**-23
# The cosine of two unrelated vectors of 32 values is rarely above this.
_RELATED = 0.5
_WRAPPER = re.compile(r"_(fsdp|checkpoint)_wrapped_(module\.)?|\b_orig_mod\.")

FlawKind = Literal[
    "shard", "shape", "overwritten", "missing", "untrained", "unrelated", "other", "earlier"
]
"""From the worst to the mildest."""


@dataclass(frozen=True)
class Flaw:
    kind: FlawKind
    name: str
    """The parameter's FQN, or its key if that is not known."""
    detail: str = ""
    """A phrase for the message, which the name is to follow."""


@functools.cache
def flaws_of(contents: Contents) -> list[Flaw]:
    """At most one for each key, and the worst first."""
    if contents.save.write_error or contents.save.read_error:
        return []
    found = dict(_unrelated(contents))
    if contents.reference:
        found.update(_beside_the_reference(contents, contents.reference))
    found.update(_overwritten(contents))
    found.update(_partial(contents))
    return sorted(found.values(), key=lambda flaw: get_args(FlawKind).index(flaw.kind))


def has_weights(contents: Contents) -> bool:
    """False for a file of metrics, of random states or of an optimizer alone."""
    has_shape = any(each.shape in contents.shapes for _, each in contents.save.tensors)
    return has_shape or bool(contents.held or flaws_of(contents)) or contents.is_flat


def is_vouched_for(contents: Contents) -> bool:
    """Whether it holds trained weights, or whatever the reference has made of them."""
    reference = contents.reference
    if flaws_of(contents):
        return False
    if contents.recognised:
        return reference is not None or _is_only_rearranged(contents)
    theirs = reference.tensors if reference else {}
    weights = {key: found[0] for key, found in theirs.items() if found[0].shape in contents.shapes}
    pairs = ((contents.tensors.get(key), expected) for key, expected in weights.items())
    are_alike = all(found and _is_alike(found[0], expected) for found, expected in pairs)
    return are_alike and bool(weights.keys() - contents.untrained.keys())


def is_cast(contents: Contents) -> bool:
    """Whether its untrained tensors are in 16 bits, where a slow average may not have moved yet."""
    tensors = (each for key in contents.untrained for each in contents.tensors[key])
    return any(each.epsilon > _FP32_EPSILON for each in tensors)


def wrapper_key(contents: Contents, has_ddp: bool) -> tuple[str, str] | None:
    """The key of a trained weight that has a wrapper's name in it, and that name."""
    for key, weights in contents.recognised.items():
        if wrapper := _WRAPPER.search(key):
            return key, wrapper[0]
        if has_ddp and last_key(key) in (f"module.{each.name}" for each in weights):
            return key, "module."
    return None


def ranks_without_moments(contents: Contents) -> list[int]:
    """The ranks whose shards of the optimizer's state it lacks, if it has another rank's."""
    saved, own = contents.save.optimizer, dict[int, set[int]]()
    states = contents.history.states_at(contents.save.progress, "update") if saved else ()
    for rank, state in states:
        own[rank] = set()
        for name, entries in state.optimizer.items():
            if not state.weights[name].is_whole:
                # A counter, or a moment that is still zero, is the same on all ranks.
                varied = (each for each in entries.values() if len(set(each)) > 8)
                own[rank].update(map(zlib.crc32, varied))
    if not any(digests and digests <= saved for digests in own.values()):
        return []
    return [rank for rank, digests in own.items() if digests and digests.isdisjoint(saved)]


def _partial(contents: Contents) -> Iterator[tuple[str, Flaw]]:
    for key, (tensor, *_) in contents.tensors.items():
        is_weight = tensor.shape in contents.shapes or key.endswith("_flat_param")
        if is_weight and not tensor.is_whole:
            detail = f"{tensor.numel:,} of the {math.prod(tensor.shape):,} values of"
            yield key, Flaw("shard", contents.name_of_shard(tensor) or last_key(key), detail)


def _overwritten(contents: Contents) -> Iterator[tuple[str, Flaw]]:
    for rank, file in contents.save.rivals:
        for key, weights in contents.held.items():
            if key not in file.tensors:
                yield key, Flaw("overwritten", weights[0].name, f"Rank {rank}")


def _unrelated(contents: Contents) -> list[tuple[str, Flaw]]:
    """Matrices under the names of trained ones, if most are no more like those than chance."""
    named, found = 0, []
    for key, (tensor, *_) in contents.tensors.items():
        namesakes = contents.namesakes(key, contents.trained) if len(tensor.shape) > 1 else []
        named += bool(namesakes)
        is_known = key in contents.untrained or key in contents.recognised
        if namesakes and tensor.is_whole and not (is_known or tensor.is_constant):
            # An average lies between the first weights and the latest.
            ends = [*namesakes, *contents.namesakes(key, contents.first)]
            if all(_cosine(tensor, each.fingerprint) < _RELATED for each in ends):
                found.append((key, Flaw("unrelated", namesakes[0].name)))
    # With a second model in the file or in the job, equal names may be that model's.
    is_the_only_model = not contents.recognised and len({e.model for e in contents.first}) == 1
    return found if is_the_only_model and len(found) > max(1, named / 2) else []


def _cosine(left: Fingerprint, right: Fingerprint) -> float:
    norms = math.hypot(*left.values) * math.hypot(*right.values)
    product = sum(a * b for a, b in zip(left.values, right.values, strict=True))
    return product / norms if norms else 1.0


def _beside_the_reference(ours: Contents, theirs: Contents) -> Iterator[tuple[str, Flaw]]:
    has_run_alike = _are_alike(ours.trained, theirs.trained)
    held = {each.name for found in ours.held.values() for each in found}
    for key, (expected, *_) in theirs.tensors.items():
        live = {each.name for each in theirs.held.get(key, ())}
        is_weight = bool(live or theirs.namesakes(key, theirs.first))
        is_converted = len(expected.shape) > 1 and (theirs.held or expected.shape in ours.shapes)
        if not (math.isfinite(expected.squares) and (is_weight or is_converted)):
            continue
        name = min(live, default=last_key(key))
        found = next(iter(ours.tensors.get(key, ())), None)
        if found is None or found.shape != expected.shape:
            # Files of single ranks may hold shards in any form.
            if ours.is_per_rank or ours.is_flat or not live.isdisjoint(held):
                continue
            if found and is_weight:
                detail = f"the shape {found.shape} in place of {expected.shape} for"
                yield key, Flaw("shape", name, detail)
            elif live:
                yield key, Flaw("missing", name)
        elif key not in ours.held:
            # A cast to 16 bits may make an average look like the live weight in one run only.
            should_be_live = _is_as_updated(theirs, key) and expected.epsilon <= _FP32_EPSILON
            if should_be_live or (has_run_alike and not _is_alike(found, expected)):
                yield key, Flaw(_kind_of_values(ours, key), name)
        elif not _is_as_updated(ours, key):
            # The model holds these values, but not from an update: a load may have spoilt them.
            is_spoilt = has_run_alike and not _is_alike(found, expected)
            if is_spoilt:
                yield key, Flaw("other", name)


def _is_as_updated(contents: Contents, key: str) -> bool:
    return any(each in contents.trained for each in contents.held.get(key, ()))


def _kind_of_values(contents: Contents, key: str) -> FlawKind:
    if key in contents.untrained:
        return "untrained"
    return "earlier" if key in contents.earlier[1] else "other"


def _is_only_rearranged(contents: Contents) -> bool:
    """Splitting or permuting the matrices that were not recognised would keep their norm."""
    held = {each.name for found in contents.recognised.values() for each in found}
    absent = (each.fingerprint for each in contents.trained if each.name not in held)
    wanted = [each for each in absent if len(each.shape) > 1]
    got = [each for each in contents.unknown if len(each.shape) > 1]
    if not (wanted and got):
        return True
    tolerance = 2 * max(_FP32_EPSILON, *(each.epsilon for each in got))
    squares = [sum(each.squares for each in side) for side in (wanted, got)]
    return math.isclose(*squares, rel_tol=tolerance)


def _are_alike(ours: Sequence[Weight], theirs: Sequence[Weight]) -> bool:
    expected = {each.name: each.fingerprint for each in theirs}
    return all(e.name in expected and _is_alike(e.fingerprint, expected[e.name]) for e in ours)


def _is_alike(ours: Fingerprint, theirs: Fingerprint) -> bool:
    return ours.is_close(theirs, max(_CLOSE, 2 * ours.epsilon, 2 * theirs.epsilon))
