"""What the tape found: how each received gradient fits the true one. See [Note: The tape]."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from shardcheck.data.finding import Location

Holder = tuple[int, str]
"""A rank, and the FQN of one of its parameters."""


@dataclass(frozen=True)
class Taped:
    """A rank has written its tape of a step to a file."""

    step: int
    file: str
    has_optimizers: bool
    """Its updates are to be replayed too, which takes the optimizer's state of earlier steps."""


@dataclass(frozen=True)
class NotTaped:
    """Why the tape cannot follow a step, as a clause in which "it" is the tape."""

    reason: str


@dataclass(frozen=True)
class UpdatesNotReplayed:
    reason: str


@dataclass(frozen=True)
class Fit:
    """One parameter's received gradient, before clipping, as a multiple of the true one."""

    size: float
    """The norm of the true gradient."""
    ratio: float
    """The multiple that comes closest."""
    residual: float
    """The distance from that multiple."""
    tolerance: float
    """The distance that rounding explains, at a ratio of 1."""
    twins: int = 1
    """If above 1, its replicas may instead be this many shards that were drawn from one seed."""
    factor: float = 1.0
    """What the program multiplied it by after backward, at `scaled_at`."""
    scaled_at: Location | None = None
    reduced_at: Location | None = None
    """The line that passed it through a collective after backward."""
    is_sharded: bool = False

    def distance(self, scale: float) -> float:
        """From `scale` times the true gradient."""
        gap = min(abs(self.ratio - scale), abs(self.ratio - scale / self.twins))
        return math.hypot(self.residual, gap * self.size)

    def matches(self, scale: float) -> bool:
        return self.distance(scale) <= self.tolerance * abs(scale)

    @property
    def has_true_direction(self) -> bool:
        return self.size > self.tolerance and self.ratio != 0 and self.matches(self.ratio)


@dataclass(frozen=True)
class Term:
    """One sum or mean over tokens in one rank's loss. A token is whatever it adds up."""

    callers: tuple[Location, ...]
    """The user's lines that computed it, the innermost first."""
    operator: str
    rank: int
    tokens: int
    weight: float
    """Of each token, in the mean over ranks of the sum of their losses."""

    @property
    def total(self) -> float:
        return self.tokens * self.weight


@dataclass(frozen=True)
class Lookalikes:
    """Two tensors that start equal and get different gradients. Nothing says if they are one."""

    first: Holder
    second: Holder
    is_across_stages: bool


@dataclass(frozen=True)
class Passage:
    """A collective through which activations pass on their way to the loss."""

    operation: str
    function: str | None
    """The custom `autograd.Function` that calls it."""
    location: Location | None
    parameters: frozenset[str]
    """Those whose gradient comes back through it."""
    is_dropped: bool
    """The run's gradient is right only if none comes back through it."""


@dataclass(frozen=True)
class Replayed:
    """One step's gradients against the true gradient of the mean of the ranks' losses."""

    step: int
    fits: Mapping[str, Fit]
    unjudged: Mapping[str, str]
    """The parameters that have no fit, each with the reason."""
    caveat: str | None = None
    """Something that the tape may have misread, so that a difference proves nothing."""
    terms: Sequence[Term] = ()
    micro_batches: int = 1
    models: Sequence[Sequence[int]] = ((0,),)
    """The sets of ranks that exchange activations, and so work on one copy of the model."""
    only_sums: bool = False
    """They do so by all-reduce alone, so each rank's tokens must be those of the others."""
    averaged_experts: Sequence[str] = ()
    """Experts that are replicas of the other experts to which an all-to-all sends tokens."""
    replicas: Sequence[Sequence[Holder]] = ()
    """The sets of tensors that are one parameter, or one shard of it."""
    unsynchronised: Sequence[tuple[Holder, Holder]] = ()
    """Replicas that got different gradients."""
    lookalikes: Sequence[Lookalikes] = ()
    clips: Sequence[Mapping[str, float]] = ()
    """For each rank, the factor by which each gradient was clipped."""
    norms: tuple[float, ...] = (0.0,)
    """Of the whole gradient after clipping: the Euclidean norm, and then the other usual ones."""
    noise: float = 0.0
    """The relative error of one kernel, in the coarsest dtype of the step."""
    is_rewritten: bool = False
    """The program changed some gradients on purpose, so those of backward were fitted."""
    passages: Sequence[Passage] = ()
    """Listed only if there is something to explain."""

    @property
    def ranks_in_a_model(self) -> int:
        return len(self.models[0])

    @cached_property
    def term_weights(self) -> list[float]:
        """The total weight of the tokens of each term, the largest first. A true mean has 1."""
        totals: dict[object, float] = {}
        for term in self.terms:
            totals[term.callers] = totals.get(term.callers, 0.0) + term.total
        # Two means on one line may cancel, as in a Wasserstein critic's loss.
        return sorted((abs(total) for total in totals.values() if total), reverse=True)

    @cached_property
    def scale(self) -> float:
        """The multiple of the true gradient that the model as a whole got.

        A loss scaler, a summed loss and a pipeline's division all give a right run another than 1.
        """
        clear = [fit for fit in self.fits.values() if fit.has_true_direction]
        clear = [fit for fit in clear if fit.ratio * fit.factor > 0]  # Not if the sign is wrong.
        clear.sort(key=lambda fit: fit.tolerance / fit.size)
        # Of the ratios that are about equal, the one that was measured best.
        candidates: dict[str, float] = {}
        votes = Counter[str]()
        for fit in clear:
            for ratio in {fit.ratio, fit.ratio * fit.twins}:
                votes[key := f"{ratio:.2g}"] += 1
                candidates.setdefault(key, ratio)
        means = [1 / weight for weight in self.term_weights[:1]] or [1.0]

        def rank(scale: float) -> tuple[bool, int]:
            is_mean = math.isclose(scale, means[0], rel_tol=0.05)
            return is_mean, sum(fit.matches(scale) for fit in clear)

        return max((candidates[key] for key, _ in votes.most_common(8)), key=rank, default=means[0])

    @cached_property
    def factor(self) -> float | None:
        """How much the main term's tokens weigh together in the gradient. None for a true mean."""
        factor = abs(self.scale) * self.term_weights[0] if self.term_weights else 0
        return None if not factor or self.is_close(factor, 1) else factor

    def is_close(self, value: float, wanted: float) -> bool:
        """For ratios and norms that were measured in this step."""
        return math.isclose(value, wanted, rel_tol=max(1e-3, 4 * self.noise))

    @cached_property
    def rescaled(self) -> list[str]:
        """Right, but for a factor that the program itself gave these gradients and not the rest."""
        usual = next((fit.factor for fit in self.fits.values() if fit.matches(self.scale)), 1.0)
        odd = {name: fit for name, fit in self.fits.items() if not fit.matches(self.scale)}
        return [name for name, fit in odd.items() if fit.matches(self.scale * fit.factor / usual)]

    @cached_property
    def wrong(self) -> list[str]:
        """The parameters whose gradient is not the true one, the worst first."""
        odd = [name for name, fit in self.fits.items() if not fit.matches(self.scale)]
        names = [name for name in odd if name not in self.rescaled]
        return sorted(names, key=lambda name: -self.error(name))

    def error(self, name: str) -> float:
        """The distance of a gradient from the true one, relative to the larger of the two."""
        fit = self.fits[name]
        larger = max(fit.size * abs(self.scale), math.hypot(fit.size * fit.ratio, fit.residual))
        return fit.distance(self.scale) / larger
