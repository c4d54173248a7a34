"""Mistakes in the forward pass of a tensor-parallel model."""

from collections.abc import Iterator

from shardcheck.data.forward import DeclaredReplicated, TwinCompared
from shardcheck.judge.cause import TRAINING_OR_CRASH, Diagnosis, cause
from shardcheck.judge.causes.parallelism import unshared_batches
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.forward import first_unshared, module_named
from shardcheck.judge.phrases import at, ranks_named


@cause(
    "fused-layer-split",
    mistake="One layer computes several things, such as a gate and a value, or query, key and "
    "value. ColwiseParallel gives each rank a block of its rows, and each rank then cuts its own "
    "block into the parts. It trains, but the saved weights compute another function unsharded.",
    evidence="The model differs from its unsharded twin, and equals it once the layer's rows are "
    "read as interleaved by rank. The program never had the weight in that other order.",
    fix="use one layer for each part; or gather the output, with output_layouts=Replicate(); or "
    "interleave the rows by rank before sharding, and undo that when you save.",
)
def fused_layer_split(evidence: Evidence) -> Iterator[Diagnosis]:
    compared = evidence.twin.each(TwinCompared) if evidence.twin else ()
    fact = next((each for each in compared if each.fused), None)
    if fact and fact.deviation:
        layer = fact.fused[0].removesuffix(".weight")
        yield Diagnosis(
            "forward-matches",
            f"The fused layer {layer} is split across the ranks\n"
            f"{module_named(fact.deviation)} cuts each rank's block of the output into "
            f"{fact.parts} parts, which are not the parts of the whole output.",
            fact.fused,
            explains={"forward-matches"},
            location=fact.deviation.location,
        )


@cause(
    "unshared-batch",
    mistake="The ranks of a tensor-parallel group get different batches, as from a sampler over "
    "all ranks. Each computes its part of a layer on its own batch, and the parts are added up. In "
    "a pipeline, the last stage has the labels of other samples.",
    evidence="The model's inputs differ between ranks that declare a tensor replicated or add up "
    "their activations, or two stages load other indices of one dataset.",
    fix="split the data over the data-parallel dimension only, as in DistributedSampler(data, "
    "dp_mesh.size(), dp_mesh.get_local_rank()), and seed random data by that rank.",
)
def unshared_batch(evidence: Evidence) -> Iterator[Diagnosis]:
    if (found := first_unshared(evidence.fsdp)) and found[1].batch != found[2].batch:
        rank, ours, _ = found
        yield Diagnosis(
            "ranks-agree",
            f"{_pair(rank, ours)} share their activations, but get different batches\n"
            f"The model is called with them{at(ours.called_at)}. {_declared(ours)}",
            explains=TRAINING_OR_CRASH,
            step=ours.step,
            rank=rank,
            location=ours.called_at,
        )
    elif not found:
        yield from unshared_batches(evidence)


@cause(
    "unshared-activation",
    mistake="An activation that a tensor-parallel layer takes for replicated differs by rank. "
    "Usually the ranks have different seeds, and so draw different dropout masks for it. Or it "
    "is a shard, and the layer's input_layouts do not say so.",
    evidence="The ranks of a group get the same batch, and a tensor that a layer declares to be "
    "replicated differs between them.",
    fix="if it is a shard, declare that, as in input_layouts=Shard(1); if not, compute it alike "
    "on every rank of the group.",
)
def unshared_activation(evidence: Evidence) -> Iterator[Diagnosis]:
    if (found := first_unshared(evidence.fsdp)) and found[1].batch == found[2].batch:
        rank, ours, theirs = found
        message = f"{_pair(rank, ours)} differ in an activation that they must share\n"
        fix = ""
        if ours.random_state != theirs.random_state:
            message = (
                f"{_pair(rank, ours)} draw different random numbers for an activation they share\n"
                f"The first are drawn in {ours.drawn_in or 'the model'}. "
            )
            fix = "give the ranks of a tensor-parallel group one seed: add only the dp rank to it."
        yield Diagnosis(
            "ranks-agree",
            message + _declared(ours),
            explains=TRAINING_OR_CRASH,
            fix=fix,
            step=ours.step,
            rank=rank,
            location=ours.location,
        )


def _pair(rank: int, fact: DeclaredReplicated) -> str:
    return ranks_named((fact.ranks[0], rank)).capitalize()


def _declared(fact: DeclaredReplicated) -> str:
    module = fact.module or "the model"
    return f"The input of {module}{at(fact.location)} is declared Replicate(), and is not equal."
