"""The result of a check, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardcheck.data.finding import Finding, Location
from shardcheck.data.fit import Fit
from shardcheck.data.memory import Memory
from shardcheck.data.parallelism import Parallelism
from shardcheck.data.plan import Plan, PlanChange
from shardcheck.data.progress import JobPart

Verdict = Literal["pass", "fail", "inconclusive"]
Outcome = Literal["pass", "fail", "skipped"]

SCHEMA = 1
"""The version of the JSON report."""
__all__ = ["SCHEMA", "Finding", "Location", "Outcome", "Report", "Verdict"]


@dataclass(frozen=True)
class Report:
    """What `verify`, `run`, `plan`, `memory` and `fit` return, and every renderer reads."""

    title: str
    backend: str
    devices: tuple[str, ...]
    world_size: int
    steps: int = 0
    fsdp_version: int | None = None
    units: int = 0
    fsdp_loss: tuple[float | None, ...] = ()
    reference_loss: tuple[float | None, ...] = ()
    checks: Mapping[str, Outcome] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    doubts: tuple[str, ...] = ()
    """Why a pass cannot be given, though nothing may have failed."""
    notes: tuple[str, ...] = ()
    """What was chosen, changed or left out, and why."""
    exact: bool = False
    """Every loss, gradient and weight equalled the reference's bit for bit."""
    differences: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """For each parameter and step, the distance from the reference in tolerances: above 1 fails."""
    output: str = ""
    """The end of what the FSDP ranks printed."""
    strict: bool = False
    """Warnings fail the report too."""
    plan: Plan | None = None
    plan_changes: tuple[PlanChange, ...] = ()
    """How `plan` and `memory` differ from a baseline."""
    memory: Memory | None = None
    traceback: str = ""
    """Of a crash that is no finding, such as one that needs a real GPU."""
    loss_meaning: str = ""
    """What the two losses are, where the program itself may log another number."""
    parallelism: Parallelism = field(default_factory=Parallelism)
    taped_steps: int = 0
    """How many of the first steps were compared with the true gradient."""
    reached: tuple[JobPart, ...] = ()
    """The parts of the job that were run, beside the steps."""
    not_checked: tuple[str, ...] = ()
    """The parts of the job that a pass does not cover, in words."""
    fit: Fit | None = None
    sources: tuple[str, ...] = field(default=(), compare=False)
    """The files of the user's modules that the check imported."""
    own_seconds: float = field(default=0.0, compare=False)
    """How long the first rank spent in shardcheck's code during the compared steps."""

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def verdict(self) -> Verdict:
        if self.has_errors or (self.strict and self.findings):
            return "fail"
        return "inconclusive" if self.doubts else "pass"

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    @property
    def causes(self) -> list[str]:
        return [finding.cause for finding in self.findings if finding.cause]

    def __str__(self) -> str:
        from shardcheck.report.text import render

        return render(self).plain

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {'; '.join(each.headline for each in self.findings)}>"

    def with_check(self, check: str, findings: Iterable[Finding] = ()) -> "Report":
        """This report with one more check, which fails if any of its findings is an error."""
        added = tuple(findings)
        failed = any(finding.severity == "error" for finding in added)
        checks: dict[str, Outcome] = {**self.checks, check: "fail" if failed else "pass"}
        return replace(self, checks=checks, findings=self.findings + added)

    def with_parallelism(self, parallelism: Parallelism) -> "Report":
        """Sets it in the report and in its plan."""
        plan = self.plan and replace(self.plan, parallelism=parallelism)
        return replace(self, parallelism=parallelism, plan=plan)

    def with_skipped(self, check: str) -> "Report":
        return replace(self, checks={**self.checks, check: "skipped"})

    def with_notes(self, *notes: str) -> "Report":
        return replace(self, notes=(*self.notes, *notes))

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        result = {
            "schema": SCHEMA,
            "title": self.title,
            "verdict": self.verdict,
            "backend": self.backend,
            "devices": list(self.devices),
            "world_size": self.world_size,
            "steps": self.steps,
            "fsdp": {"version": self.fsdp_version, "units": self.units},
            "parallelism": self.parallelism.to_dict(),
            "loss": {"fsdp": list(self.fsdp_loss), "reference": list(self.reference_loss)},
            "exact": self.exact,
            "taped_steps": self.taped_steps,
            "reached": list(self.reached),
            "not_checked": list(self.not_checked),
            "checks": dict(self.checks),
            "findings": [finding.to_dict() for finding in self.findings],
            "doubts": list(self.doubts),
            "notes": list(self.notes),
        }
        if self.traceback:
            result["traceback"] = self.traceback
        if self.loss_meaning:
            result["loss_meaning"] = self.loss_meaning
        if self.plan:
            result["plan"] = self.plan.to_dict()
            result["plan_changes"] = [vars(change) for change in self.plan_changes]
        if self.memory:
            result["memory"] = self.memory.to_dict()
        if self.fit:
            result["fit"] = self.fit.to_dict()
        return result
