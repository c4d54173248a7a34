"""One finding for one fault, with its symptoms under it, and in a fixed order."""

from fixtures.traces import BIAS_1, EMBED, HEAD, NAMES, WEIGHT_0, WEIGHT_1, Case, diagnosis, symptom
from shardcheck.judge.folding import fold


def outline(findings):
    """Each finding's cause or check, and the checks of the symptoms under it."""
    return [
        (each.cause or each.check, [text.partition(":")[0] for text in each.symptoms])
        for each in findings
    ]


def test_a_cause_takes_the_symptoms_that_it_explains_and_leaves_the_others():
    causes = [diagnosis("a", explains=["finite"])]
    first, second = fold(causes, [symptom("finite"), symptom("completes")])
    assert (first.cause, first.symptoms) == ("a", ("finite: finite was seen",))
    assert (second.cause, second.check, second.fix) == (None, "completes", "look.")


def test_a_warning_hides_no_error_and_comes_after_it():
    causes = [diagnosis("a", explains=["finite"], severity="warning")]
    symptoms = [symptom("finite", is_consequence=True)]
    assert outline(fold(causes, symptoms)) == [("finite", []), ("a", [])]


def test_a_local_cause_explains_only_its_own_parameters():
    causes = [diagnosis("a", "x", explains=["finite"], is_local=True)]
    assert outline(fold(causes, [symptom("finite", "x")])) == [("a", ["finite"])]
    _, rest = fold(causes, [symptom("finite", "x", "y")])
    assert (rest.cause, rest.parameters) == (None, ("y",))


def test_any_other_cause_explains_all_parameters():
    causes = [diagnosis("a", "x", explains=["finite"])]
    assert outline(fold(causes, [symptom("finite", "x", "y")])) == [("a", ["finite"])]


def test_local_causes_explain_a_symptom_together_and_the_closest_takes_it():
    causes = [
        diagnosis("a", "x", explains=["finite"], is_local=True),
        diagnosis("b", "y", "z", explains=["finite"], is_local=True),
    ]
    findings = fold(causes, [symptom("finite", "x", "y", "z")])
    assert outline(findings) == [("a", []), ("b", ["finite"])]


def test_of_two_equally_close_causes_the_first_takes_a_symptom():
    causes = [diagnosis("a", explains=["finite"]), diagnosis("b", explains=["finite"])]
    assert outline(fold(causes, [symptom("finite")])) == [("a", ["finite"]), ("b", [])]


def test_a_consequence_goes_under_any_error():
    symptoms = [symptom("finite", "y", is_consequence=True)]
    assert outline(fold([diagnosis("a", "x")], symptoms)) == [("a", ["finite"])]


def test_a_consequence_never_leads_even_if_it_is_of_an_earlier_step():
    symptoms = [symptom("finite", step=1, is_consequence=True), symptom("completes", step=2)]
    assert outline(fold([], symptoms)) == [("completes", ["finite"])]


def test_symptoms_in_one_parameter_go_under_the_earliest():
    symptoms = [
        symptom("finite", "x", step=2),
        symptom("ranks-agree", "x", step=1),
        symptom("updates-match", "y", step=3),
    ]
    assert outline(fold([], symptoms)) == [("ranks-agree", ["finite"]), ("updates-match", [])]


def test_a_warning_in_the_same_parameter_stays_apart():
    symptoms = [symptom("finite", "x"), symptom("sharded", "x", severity="warning")]
    assert outline(fold([], symptoms)) == [("finite", []), ("sharded", [])]


def test_a_finding_takes_from_its_symptom_only_what_it_lacks():
    seen = [symptom("completes", step=3, rank=1, traceback="Traceback")]
    (lacking,) = fold([diagnosis("a", explains=["completes"])], seen)
    (knowing,) = fold([diagnosis("a", explains=["completes"], step=0, rank=0)], seen)
    assert (lacking.step, lacking.rank, lacking.traceback) == (3, 1, "Traceback")
    assert (knowing.step, knowing.rank) == (0, 0)


def test_a_rules_own_fix_replaces_that_of_its_cause():
    findings = fold([diagnosis("a"), diagnosis("b", fix="a closer one.")], [])
    assert [each.fix for each in findings] == ["the usual fix.", "a closer one."]


def test_the_root_is_not_listed_among_the_parameters():
    assert fold([diagnosis("a", "", "x")], [])[0].parameters == ("x",)


def test_all_that_follows_a_wrong_gradient_goes_under_it_and_still_fails_its_check():
    case = Case()
    case.differs("backward", 1, HEAD)
    case.differs("update", 1, HEAD)
    case.fsdp.change(2, loss=9.0)
    report = case.report()
    assert outline(report.findings) == [("gradients-match", ["updates-match", "loss-curve"])]
    assert (report.checks["updates-match"], report.checks["loss-curve"]) == ("fail", "fail")


def test_a_second_fault_is_not_hidden_by_a_local_cause():
    case = Case(outside=[HEAD])
    case.fsdp.holds(HEAD, [1.0, 2.0], since=1)
    case.differs("step", 1, HEAD, WEIGHT_0)
    known, unknown = case.report().findings
    assert (known.cause, unknown.cause) == ("unsynced-parameter", None)
    assert unknown.parameters == (WEIGHT_0,)


def test_several_causes_come_in_a_fixed_order_with_the_errors_first():
    case = Case(outside=[HEAD], units=[""])
    case.fsdp.holds(HEAD, [1.0, 2.0], since=1)
    case.fsdp.untied("a.weight", "b.weight")
    case.fsdp.sharded_late("layers.0", "Net")
    case.fsdp.rounded_away(EMBED, elements=64, never_moved=64)
    case.fsdp.unfilled("frequencies")
    case.fsdp.change(inputs=1)
    case.reference.change(inputs=1)
    case.reference.rounded("positions", is_buffer=False, use="index", error=1.0)
    case.fsdp.output_modified("layers.1")
    case.fsdp.bypassed(WEIGHT_0)
    case.differs("backward", 1, WEIGHT_0)
    case.fsdp.blank_optimizer(was_restored=True)
    case.fsdp.recomputed("layers.0", drew_random_numbers=True)
    assert case.report().causes == [
        "checkpoint-rng",
        "resume-differs",
        "bypassed-forward",
        "output-modified",
        "lossy-cast",
        "uninitialised-tensor",
        "low-precision-weights",
        "wrap-order",
        "unsynced-parameter",
        "broken-tie",
        "same-batches",
        "single-unit",
    ]


def test_the_causes_that_need_a_first_difference_come_in_a_fixed_order_too():
    case = Case(ranks=4, shards=2, script=True, steps=4)
    case.differs("backward", 1, WEIGHT_1, BIAS_1, ratio=0.5)
    case.fsdp.optimizer(NAMES[1:], orphans=1)
    case.fsdp.no_update(EMBED)
    case.fsdp.holds(HEAD, [1.0, 1.0, 2.0, 2.0])
    case.weighs_tokens(*[(10, 10, 10, 30)] * 4)
    case.reference.reached(*NAMES, uneven=[BIAS_1])
    assert case.report().causes == [
        "collective-mismatch",
        "gradient-scale",
        "uneven-token-mean",
        "replica-init",
        "stale-optimizer",
        "partial-mesh",
    ]
