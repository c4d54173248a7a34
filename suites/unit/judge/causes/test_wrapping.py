"""The rules about what is wrapped, each with a near twin that it must not name."""

import pytest

from fixtures.traces import EMBED, FAULT_LINE, HEAD, WEIGHT_0, Case


@pytest.mark.parametrize("script", [False, True])
def test_a_model_without_units_is_named_once_however_its_ranks_drift(script):
    case = Case(units=[], script=script)
    case.fsdp.holds(HEAD, [1.0, 2.0])
    assert (case.finding().cause, case.report().checks["sharded"]) == ("not-sharded", "fail")


def test_a_script_that_crashes_before_its_first_step_may_not_have_wrapped_yet():
    case = Case(units=[], script=True)
    case.crashes(1)
    assert (case.finding().check, case.finding().cause) == ("completes", None)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"outside": [HEAD]}, "fully_shard(model)"),
        ({"outside": [HEAD], "version": 1}, "FullyShardedDataParallel"),
        ({"ignored": [HEAD]}, "ignore only frozen parameters"),
    ],
)
def test_a_parameter_that_drifts_outside_the_units_is_named(options, fix):
    case = Case(**options)
    case.fsdp.holds(HEAD, [1.0, 1.25], since=1)
    case.differs("step", 1, HEAD)
    found = case.finding()
    assert (found.cause, found.check) == ("unsynced-parameter", "ranks-agree")
    assert (found.parameters, case.report().checks["sharded"]) == ((HEAD,), "fail")
    assert "After step 3 ranks 0 and 1 differ by 2.5e-01. The loss still falls." in found.message
    assert fix in found.fix


def test_a_parameter_that_is_averaged_by_hand_after_backward_is_a_warning():
    case = Case(outside=[HEAD])
    case.fsdp.holds(HEAD, [1.0, 1.0])
    case.differs("backward", 1, HEAD)
    assert (case.finding().cause, case.finding().severity) == ("unsynced-parameter", "warning")
    assert case.report().verdict == "pass"


def test_ranks_that_agree_only_because_their_losses_do_are_not_synchronised():
    case = Case(outside=[HEAD])
    for run in case.runs:
        run.change(loss=1.0)
    assert (case.finding().cause, case.finding().severity) == ("unsynced-parameter", "error")


def test_a_frozen_parameter_may_lie_outside_the_units():
    case = Case(outside=[HEAD], frozen=[HEAD])
    case.fsdp.no_gradient(HEAD)
    assert case.is_clean()


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("RuntimeError: got mixed torch.Tensor and DTensor", "unsynced-parameter"),
        ("RuntimeError: shapes cannot be multiplied", None),
    ],
)
def test_a_parameter_outside_the_units_explains_only_a_crash_on_mixed_tensors(error, cause):
    case = Case(outside=[HEAD])
    case.crashes(1, error)
    assert case.finding().cause == cause


@pytest.mark.parametrize(("replicas", "cause"), [(1, "partial-mesh"), (2, None)])
def test_a_mesh_that_leaves_ranks_out_explains_a_wrong_gradient(replicas, cause):
    case = Case(ranks=4, shards=2, replicas=replicas)
    case.differs("backward", 1, WEIGHT_0)
    assert (case.finding().cause, case.finding().parameters) == (cause, (WEIGHT_0,))


def test_a_small_mesh_whose_gradients_are_right_is_fine():
    assert Case(ranks=4, shards=2).is_clean()


def test_a_tie_that_is_split_between_units_is_named_with_them():
    case = Case(units=["layers.0", "layers.1", "head", ""])
    case.fsdp.untied(EMBED, HEAD)
    assert (case.finding().cause, case.finding().parameters) == ("broken-tie", (EMBED, HEAD))
    assert "They are held by the root and head." in case.finding().message


def test_a_tie_that_to_empty_breaks_is_named_with_that_line():
    case = Case()
    case.fsdp.untied(EMBED, HEAD, by_to_empty=True)
    assert (case.finding().cause, case.finding().location) == ("broken-tie", FAULT_LINE)
    assert "tie them again" in case.finding().fix


def test_what_is_left_of_a_broken_tie_is_no_further_fault():
    case = Case(outside=[HEAD])
    case.fsdp.untied(EMBED, HEAD)
    case.fsdp.holds(HEAD, [1.0, 2.0])
    assert case.finding().cause == "broken-tie"


@pytest.mark.parametrize("units", [[""], ["head", ""], ["layers", ""]])
def test_one_unit_that_holds_every_layer_is_a_warning(units):
    found = Case(units=units).finding()
    assert (found.cause, found.severity) == ("single-unit", "warning")
    assert found.fix == "wrap each Block."


def test_layers_in_two_units_are_fine():
    assert Case(units=["layers.0", ""]).is_clean()


def test_a_module_that_is_sharded_after_its_parent_explains_the_crash():
    case = Case()
    case.fsdp.sharded_late("layers.0", "Net")
    case.crashes(1)
    found = case.finding()
    assert (found.cause, found.parameters) == ("wrap-order", ("layers.0",))
    assert found.headline == "layers.0 is sharded after the Net around it"
