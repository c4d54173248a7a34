"""Whatever correct set-up hypothesis draws passes, and fails once it is given a fault."""

from dataclasses import replace

import pytest
from hypothesis import Phase, event, example, given, settings
from hypothesis import strategies as st

from fixtures.generated import FAULTS, LOOPS, OPTIMIZERS, Generated, SetUp, Shape, with_fault
from fixtures.generated_meshes import SPLITS, MeshSetUp
from shardcheck import verify
from shardcheck.strategies import wrap_policies

# Each example launches real ranks, so shrinking one takes minutes.
is_quick = settings.get_current_profile_name() == "quick"
launching = (
    settings(max_examples=5, phases=[Phase.explicit, Phase.generate]) if is_quick else settings()
)

shapes = st.builds(
    Shape,
    vocabulary=st.integers(5, 13),
    width=st.integers(3, 9),
    hidden=st.lists(st.integers(1, 11), min_size=1, max_size=3).map(tuple),
    tied=st.booleans(),
    dropout=st.booleans(),
    frozen=st.sampled_from([None, "embed", "blocks.0", "blocks.0.norm"]),
    has_unused_part=st.booleans(),
)


@st.composite
def set_ups(draw):
    shape, world_size = draw(shapes), draw(st.sampled_from([2, 3, 4, 1]))
    optimizer, loop = draw(st.sampled_from(list(OPTIMIZERS))), draw(st.sampled_from(LOOPS))
    defers = loop.endswith("without sync")
    # Two crashes in torch itself: FSDP1's on a tie in mixed precision when nothing is sharded,
    # and FSDP2's on a unit that has never run. Both need gradients that wait to be reduced.
    needs_fp32 = defers and shape.tied and world_size == 1
    policies = wrap_policies(
        Generated(shape),
        world_size=world_size,
        precisions=("fp32",) if needs_fp32 else ("fp32", "bf16", "fp16"),
        exclude=["spare"] if defers else [],
    )
    policy = draw(policies)
    return SetUp(shape, world_size, policy, optimizer, loop)


@st.composite
def mesh_set_ups(draw):
    split, replicas = draw(st.sampled_from(SPLITS)), draw(st.sampled_from([1, 2]))
    uses_fsdp = split != "none" and (replicas > 1 or draw(st.booleans()))
    return MeshSetUp(
        vocabulary=4 * draw(st.integers(2, 4)),
        width=draw(st.integers(3, 9)),
        hidden=4 * draw(st.integers(1, 3)),
        split=split,
        replicas=replicas + (split == "none"),
        uses_fsdp=uses_fsdp,
        in_bf16=uses_fsdp and draw(st.booleans()),
        optimizer=draw(st.sampled_from(list(OPTIMIZERS))),
        clips=draw(st.booleans()),
        micro_batches=draw(st.sampled_from([1, 2])),
    )


# A mesh costs several times as much to check, so about one set-up in four has one.
@pytest.mark.slow
@launching
@example(
    MeshSetUp(8, 4, 12, "Schedule1F1B", 2, True, False, "Adam", clips=False, micro_batches=1)
).via("two stages' norms that are equal after the first step")
@given(st.integers(0, 3).flatmap(lambda draw: mesh_set_ups() if draw == 3 else set_ups()))
def test_a_correct_set_up_passes(set_up):
    if isinstance(set_up, SetUp):
        event(f"FSDP{set_up.policy.version}, {set_up.policy.precision}, {set_up.world_size} ranks")
    else:
        event(f"split: {set_up.split}, {set_up.replicas} replicas")
    report = verify(set_up.scenario(), fsdp_optional=True)
    event(f"true-gradient: {report.checks['true-gradient']}")
    assert report.ok, str(report)
    # One rank, or one unit, is correct and is rightly remarked on.
    assert {finding.check for finding in report.findings} <= {"sharded"}, str(report)


@pytest.mark.slow
@launching
@given(set_ups(), st.sampled_from(list(FAULTS)), st.data())
def test_one_fault_fails_at_its_parameter(set_up, fault, data):
    set_up = replace(set_up, policy=replace(set_up.policy, use_orig_params=True))
    parameters = Generated(set_up.shape).named_parameters()
    names = [name for name, p in parameters if p.requires_grad and not name.startswith("spare")]
    name = data.draw(st.sampled_from(names))
    report = verify(with_fault(set_up, fault, name))
    assert report.verdict == "fail", str(report)
    assert report.findings[0].parameters == (name,), str(report)
