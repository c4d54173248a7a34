"""Where a difference begins: the stage of the step, the parameter and the line."""

import pytest

from fixtures.scripts import FOLDER, check, set_ups
from fixtures.scripts.catalogue import ORIGIN_FAULTS
from fixtures.stages import STAGES

SCRIPT = "origin_faults.py"
FAST = {"never_syncs_one_unit"}
FAULTS = set_ups(SCRIPT, FAST)


def marked_line(fault):
    """The line that ends with `# here`, in the fault's function."""
    lines = (FOLDER / SCRIPT).read_text().splitlines()
    start = lines.index(f"def {fault}():")
    body = lines[start + 1 :]
    end = next(at for at, line in enumerate(body) if line and not line.startswith(" "))
    marked = [at for at, line in enumerate(body[:end]) if line.endswith("# here")]
    return start + 2 + marked[0] if marked else None


@pytest.mark.parametrize("fault", FAULTS)
def test_a_finding_says_where_the_fault_begins(fault):
    report = check(SCRIPT, fault, finish=False)

    assert ORIGIN_FAULTS[fault].is_named(report), str(report)
    (finding,) = report.findings
    if line := marked_line(fault):
        assert finding.location.line == line
    assert fault not in STAGES or STAGES[fault].is_named(report), str(report)
    assert bool(finding.fix) == bool(finding.cause) == ("Fix:" in str(report))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_its_fixed_twin_passes_without_a_warning(fault):
    report = check(SCRIPT, fault, "--fixed", strict=True)

    assert report.ok, str(report)
    assert ("evaluation-matches" in report.checks) == fault.startswith("evaluates")
