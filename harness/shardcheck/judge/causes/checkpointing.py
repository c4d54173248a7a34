"""Mistakes in activation checkpointing. All are the same with and without FSDP."""

from collections.abc import Iterator

from shardcheck.data.facts import CheckpointedWithoutGradient, ParamsWithGrad, Recomputed
from shardcheck.data.layout import is_within
from shardcheck.judge.cause import GRADIENTS, Diagnosis, cause
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import subject


@cause(
    "checkpoint-no-grad",
    mistake="Reentrant checkpointing follows a frozen embedding. No input of the checkpoint "
    "needs a gradient, so backward never enters it, and its layers run but do not train.",
    evidence="Trainable modules run inside a reentrant checkpoint, are never recomputed, and get "
    "no gradient.",
    fix="pass use_reentrant=False, or call model.enable_input_require_grads().",
)
def checkpoint_no_grad(evidence: Evidence) -> Iterator[Diagnosis]:
    in_fsdp_run = evidence.fsdp.first(CheckpointedWithoutGradient)
    fact = in_fsdp_run or evidence.reference.first(CheckpointedWithoutGradient)
    if fact is None:
        return
    arrived, aside = evidence.with_gradient, ""
    if not in_fsdp_run:
        arrived = set().union(*(each.names for each in evidence.reference.each(ParamsWithGrad)))
        aside = "\nFSDP1 hides that only while the frozen weights share a unit with trainable ones."
    inside = [name for name in evidence.trainable if is_within(name, *fact.modules)]
    if names := [n for n in inside if not (n in arrived or evidence.expected.is_unused(n))]:
        yield Diagnosis(
            "gradients-arrive",
            f"{subject(names, 'gets', 'get')} no gradient inside a reentrant checkpoint\n"
            f"None of its inputs needs a gradient, so backward never enters it.{aside}",
            names,
            explains=GRADIENTS if evidence.fsdp.steps else {"completes"},
            is_local=bool(evidence.moved) and not aside,
            location=fact.location,
        )


@cause(
    "checkpoint-rng",
    mistake="Recomputation draws new dropout masks, so backward differentiates another function "
    "than the one that gave the loss.",
    evidence="Modules run again during backward, and the random state has moved on afterwards.",
    fix="checkpoint with preserve_rng_state=True. accelerate's fsdp_activation_checkpointing "
    "switches it off under FSDP2: use model.gradient_checkpointing_enable() instead.",
)
def checkpoint_rng(evidence: Evidence) -> Iterator[Diagnosis]:
    if fact := next((f for f in evidence.fsdp.each(Recomputed) if f.drew_random_numbers), None):
        yield Diagnosis(
            "gradients-match",
            f"{subject(fact.modules, 'draws', 'draw')} new random numbers when recomputed\n"
            "Backward sees other dropout masks than forward did, so the gradients are wrong.",
            fact.modules,
            explains={"gradients-match", "true-gradient"},
            location=fact.location,
        )


@cause(
    "checkpointing-inactive",
    mistake="Checkpointing is switched on for a model in eval mode, which is how "
    "`from_pretrained` returns it. Nothing is recomputed, and every activation stays in memory.",
    evidence="Modules that ask for checkpointing run in eval mode and are not checkpointed. In a "
    "second run, in train mode, they are.",
    fix="call model.train() before training.",
)
def checkpointing_inactive(evidence: Evidence) -> Iterator[Diagnosis]:
    if evidence.in_train_mode is None:
        return
    if idle := evidence.fsdp.checkpointing.inactive(evidence.in_train_mode.checkpointing):
        yield Diagnosis(
            "checkpointing",
            "Checkpointing is switched on, and nothing is recomputed\n"
            f"It is skipped while {subject(idle, 'is', 'are')} in eval mode.",
            idle,
        )
