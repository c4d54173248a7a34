"""The phrases and orderings that the text, Markdown and HTML renderings share."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from shardcheck.data.finding import Finding
from shardcheck.data.memory import Memory
from shardcheck.data.plan import NAME_LISTS, Plan
from shardcheck.data.quantities import counted, format_bytes, format_count
from shardcheck.report.model import Report, Verdict

WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
NOT_CHECKED = "Not checked:"
# A pass says which of these checks it had to do without.
_WITNESSES = ["true-gradient", "updates-match", "forward-matches"]

# Control characters, those that reorder text, and the surrogates of an undecodable file name.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes the characters with which a script's text could control a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def quoted_pieces(text: str) -> list[str]:
    """Splits at backticks. The pieces at even indices are prose, and those at odd ones are code."""
    return re.split(r"(?<!`)`([^`\n]+)`(?!`)", text)


def headline(report: Report) -> str:
    """The reason for the verdict."""
    if report.verdict == "fail":
        return of_findings(report.findings)
    if report.doubts:
        return report.doubts[0].partition("\n")[0]
    return good_news(report)


def good_news(report: Report) -> str:
    """What passed, or "" if training is at fault or in doubt.

    A failed baseline does not count, since its reviewer wants to know whether training is right.
    """
    faults = (each for each in report.findings if report.strict or each.severity == "error")
    if report.doubts or any(each.check != "baseline" for each in faults):
        return ""
    if report.fit and (chosen := report.fit.chosen):
        return f"It fits in {chosen.peak} per rank. {report.fit.verified}"
    if report.reference_loss:
        news, wanted = _matches(report), ["gradients-match", *_WITNESSES]
    elif report.taped_steps:
        steps = f"{report.taped_steps} of {counted(report.steps, 'step')}"
        news, wanted = f"The model gets the true gradient in {steps}", _WITNESSES
    else:
        return "No check failed; training was not compared" if report.ok else ""
    skipped = [name for name in wanted if report.checks.get(name) == "skipped"]
    sentences = [news, _beyond_the_steps(report)]
    if left_out := [*skipped, *report.not_checked]:
        sentences.append(f"{NOT_CHECKED} {', '.join(left_out)}")
    return ". ".join(filter(None, sentences))


def _matches(report: Report) -> str:
    how = "bit for bit" if report.exact else "within rounding"
    steps = "1 step matches" if report.steps == 1 else f"{report.steps:,} steps match"
    if not report.taped_steps:
        return f"{steps} plain PyTorch {how}"
    taped = "" if report.taped_steps >= report.steps else f" {report.taped_steps} of them"
    return f"{steps} plain PyTorch {how}, and{taped} the true gradient"


def _beyond_the_steps(report: Report) -> str:
    """As in "It evaluated, saved whole weights and ended"."""
    words = {
        "evaluation": "evaluated",
        "saving": "saved whole weights" if report.checks.get("saved") == "pass" else "saved",
        "resuming": "resumed",
        "end": "ended",
    }
    *most, last = [words[stage] for stage in report.reached] or [""]
    return last and f"It {', '.join(most)}{' and ' if most else ''}{last}"


def of_findings(findings: Iterable[Finding]) -> str:
    first, *others = errors_first(findings)
    return first.headline + (f", and {counted(len(others), 'more finding')}" if others else "")


def setup(report: Report) -> str:
    """As in "FSDP2 x TP, 3 units, mesh dp=2 x tp=2, 4 ranks, gloo on cpu, 4 steps"."""
    if not report.world_size:
        return "not run"
    fsdp = report.fsdp_version and f"FSDP{report.fsdp_version}"
    mesh = report.parallelism.mesh_in_words
    parts = (
        " x ".join(report.parallelism.kinds) or fsdp,
        fsdp and counted(report.units, "unit"),
        mesh and f"mesh {mesh}",
        counted(report.world_size, "rank"),
        hardware(report),
        report.steps and counted(report.steps, "step"),
    )
    return ", ".join(part for part in parts if part)


def run_name(report: Report) -> str:
    """What the run under check is called beside its losses."""
    return "FSDP" if report.fsdp_version or report.reference_loss else "This run"


def mesh_of(plan: Plan) -> str:
    """Empty if there is nothing to add to the number of ranks."""
    mesh = plan.parallelism.mesh_in_words
    return f"{mesh} (the plan is of rank 0's stages)" if "PP" in plan.parallelism.kinds else mesh


def hardware(report: Report) -> str:
    devices = " + ".join(dict.fromkeys(report.devices))
    return f"{report.backend} on {devices}" if devices else "simulated"


def place(finding: Finding) -> str:
    """As in "step 2, rank 0, train.py:30"."""
    counts = {"step": finding.step, "rank": finding.rank}
    parts = [f"{name} {number}" for name, number in counts.items() if number is not None]
    if finding.location:
        parts.append(str(finding.location))
    return ", ".join(parts)


def fix_line(finding: Finding) -> list[str]:
    return [f"Fix: {finding.fix}"] if finding.fix else []


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "error")


def worst_first(reports: Iterable[Report]) -> list[Report]:
    return sorted(reports, key=lambda each: (WORST_FIRST.index(each.verdict), not each.findings))


def tally(reports: Sequence[Report], allowed: Sequence[Report] = ()) -> str:
    """As in "5 runs: 1 fail, 3 pass, 1 allowed to fail"."""
    verdicts = Counter(report.verdict for report in reports)
    counts = [f"{verdicts[verdict]} {verdict}" for verdict in WORST_FIRST if verdicts[verdict]]
    if allowed:
        counts.append(f"{len(allowed)} allowed to fail")
    total = counted(len(reports) + len(allowed), "run")
    return f"{total}: {', '.join(counts)}" if counts else "Nothing was checked"


def plan_title(report: Report) -> str:
    """A shrunken model may have been run, while the plan describes the full one."""
    is_as_run = report.plan and report.plan.unit_count == report.units
    return "Units" if is_as_run else "Units at full size"


def plan_facts(plan: Plan) -> dict[str, str]:
    facts = {"parameters": format_count(plan.parameters), "units": f"{plan.unit_count:,}"}
    if mesh := mesh_of(plan):
        facts["mesh"] = mesh
    if largest := plan.largest:
        facts["largest unit"] = format_count(largest.parameters)
    if plan.checkpointed is not None:
        facts["checkpointed"] = ", ".join(plan.checkpointed) or "nothing"
    for kind, traffic in (plan.collectives or {}).items():
        facts[f"{kind}s per step"] = f"{traffic.calls:,} ({format_bytes(traffic.bytes)})"
    return facts


def special_parameters(plan: Plan) -> dict[str, tuple[str, ...]]:
    lists = {label.capitalize(): getattr(plan, name) for name, label in NAME_LISTS.items()}
    return {label: names for label, names in lists.items() if names}


def memory_in_words(memory: Memory) -> str:
    """The sentences that follow the size of the peak, beginning with "per rank"."""
    other = memory.running if memory.peak is memory.loading else memory.loading
    sentences = [
        f"per rank, {memory.peak.where}",
        f"It is {format_bytes(other.total)} {other.where}",
    ]
    if memory.limit_bytes:
        sentences.append(f"The limit is {format_bytes(memory.limit_bytes)}")
    if memory.host_bytes:
        sentences.append(f"CPU offload keeps {format_bytes(memory.host_bytes)} on the host")
    return ". ".join(sentences) + "."
