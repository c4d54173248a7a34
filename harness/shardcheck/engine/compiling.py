"""What `--compile` adds to a report: that something was compiled, and what that is to blame for."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from shardcheck.data.facts import Compiled
from shardcheck.data.finding import Finding
from shardcheck.data.quantities import counted
from shardcheck.data.trace import Trace
from shardcheck.judge.causes.static import COMPILED_DIFFERS
from shardcheck.judge.endings import culprit
from shardcheck.judge.evidence import Evidence
from shardcheck.patching.user_code import OUR_FOLDER
from shardcheck.report.model import Report

_LACKS_COMPILER = ("InvalidCxxCompiler", "CppCompileError", "TritonMissing")
# Fused kernels sum in another order in every layer, which the tolerances do not allow for.
_MAY_BE_FUSION = 8
"""In tolerances. A smaller difference under inductor is neither a pass nor a proven fault."""


def with_compilation(
    report: Report, evidence: Evidence, check_eagerly: Callable[[], Report]
) -> Report:
    """`check_eagerly` runs the same check without `--compile`."""
    trace = evidence.fsdp
    graphs = Counter(each.backend for each in trace.of_rank(0, Compiled))
    for backend, count in graphs.items():
        report = report.with_notes(f"Rank 0 compiled {counted(count, 'graph')} with {backend}.")
    errors = [each for each in report.findings if each.severity == "error"]
    if errors and (doubt := _excuse(trace)):
        others = tuple(each for each in report.findings if each.check != "completes")
        traceback = next((each.traceback for each in errors if each.traceback), "")
        report = replace(report, findings=others, doubts=(doubt,), traceback=traceback)
        return report.with_skipped("completes")
    if errors:
        eager = check_eagerly()
        if eager.doubts or "fail" in eager.checks.values():
            return report.with_notes("The check does not pass without --compile either.")
        warnings = tuple(each for each in report.findings if each not in errors)
        if "inductor" in graphs and (doubt := _may_be_rounding(evidence)):
            for check in [name for name, outcome in report.checks.items() if outcome == "fail"]:
                report = report.with_skipped(check)
            return replace(report, findings=warnings, doubts=(doubt,))
        return replace(report, findings=(_blame_compilation(errors), *warnings))
    if not trace.first(Compiled):
        doubt = "Nothing was compiled. See that the steps call what torch.compile returns."
        return replace(report, doubts=(*report.doubts, doubt), exact=False)
    return report


def _excuse(trace: Trace) -> str | None:
    """Why a crash of the compiler is not the program's fault."""
    found = culprit(trace)
    if found and found[1].kind == "timeout":
        return "The compiled run did not finish in time. Compiling is slow: raise --timeout."
    error = found[1].error if found else ""
    if any(sign in error for sign in _LACKS_COMPILER):
        return "Inductor cannot build its kernels on this machine. Try --compile=aot_eager."
    # Dynamo's errors end with the frames that it was tracing.
    if OUR_FOLDER in error.partition("from user code:")[2]:
        return "torch.compile cannot trace one of shardcheck's stand-ins. Try fullgraph=False."
    return None


def _may_be_rounding(evidence: Evidence) -> str | None:
    """Only the first mismatch tells, since the two runs then go on from different values."""
    if (first := evidence.divergence) is None or not evidence.fsdp.finished:
        return None
    worst = first.differences[first.names[0]].in_tolerances
    if worst > _MAY_BE_FUSION:
        return None
    return (
        f"Under inductor, {first.names[0]} is off by {worst:.1f} tolerances, which may be the "
        "rounding of fused kernels. Check in fp32, or with --compile=aot_eager."
    )


def _blame_compilation(errors: list[Finding]) -> Finding:
    first = errors[0]
    symptoms = [
        line for each in errors for line in (f"{each.check}: {each.headline}", *each.symptoms)
    ]
    what = "fails" if first.check == "completes" else "computes something else"
    return replace(
        first,
        message="\n".join([f"The program {what} when it is compiled", *first.explanation]),
        fix=COMPILED_DIFFERS.fix,
        cause=COMPILED_DIFFERS.id,
        symptoms=tuple(symptoms),
    )
