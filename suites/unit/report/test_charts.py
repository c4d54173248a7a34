"""What the drawings show when there is too much, too little or nothing finite to draw."""

import math
import re
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from fixtures.reports import MEMORY, PASSING
from shardcheck.report import charts
from shardcheck.report.difference_map import MOST_ROWS, difference_map
from shardcheck.report.html import to_html

CURVES = st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), max_size=5)


def test_the_parameter_that_fails_first_leads_the_map_however_many_follow_it():
    differences = {f"weight{index}": [0.5] * 990 + [1e9] * 10 for index in range(100)}
    differences["weight77"] = [0.0] * 960 + [2.0] + [math.nan] * 39
    drawn = difference_map(differences)
    first, *_, rest = drawn.rows
    assert (first.name, first.levels) == ("weight77", ("same",) * 38 + ("over", "unseen"))
    assert (rest.name, rest.levels) == ("(61 others)", ("noise",) * 39 + ("far",))
    assert list(filter(drawn.is_origin, drawn.rows)) == [first]
    assert len(drawn.rows) == MOST_ROWS


def test_layers_are_folded_only_where_they_look_alike():
    differences = {"h.0.weight": [0.1], "h.0.bias": [0.0], "h.1.weight": [0.7], "h.1.bias": [3.0]}
    rows = [(row.name, row.distances) for row in difference_map(differences).rows]
    assert rows == [("h.1.bias", [3.0]), ("h.*.weight", [0.7]), ("h.0.bias", [0.0])]


def test_a_step_that_was_not_compared_is_not_drawn_as_identical():
    short, _ = difference_map({"a": [0.0, math.nan], "b": [0.0] * 3}).rows
    assert short.levels == ("same", "unseen", "unseen")


def test_a_curve_breaks_where_the_loss_is_not_finite():
    curve = charts.loss_chart(replace(PASSING, fsdp_loss=(4.0, 3.0, None, 2.0))).fsdp
    assert re.findall("[ML]", curve.path) == ["M", "L", "M"]
    assert len(curve.gaps) == 1


@given(CURVES, CURVES)
def test_any_losses_are_drawn_inside_the_frame(fsdp, reference):
    report = replace(PASSING, fsdp_loss=tuple(fsdp), reference_loss=tuple(reference))
    dots = re.findall(r'cx="(.*?)" cy="(.*?)"', to_html([report]))
    assert len(dots) == sum(loss is not None for loss in fsdp + reference)
    for x, y in dots:
        assert charts.LEFT <= float(x) <= charts.RIGHT
        assert charts.TOP <= float(y) <= charts.BOTTOM


def test_the_parts_stack_up_to_the_peak_which_is_over_the_limit():
    drawn = charts.memory_timeline(MEMORY)
    heights = [float(y) for y in re.findall(r",([\d.]+)", " ".join(drawn.areas.values()))]
    assert list(drawn.areas) == ["parameters", "gradients", "activations"]
    assert min(heights) == drawn.peak[1] < drawn.limit
    assert [name for *_, name in drawn.phases] == ["load", "forward 1", "backward 1"]
