"""Turns diagnoses and symptoms into findings, so that one fault is reported once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

from shardcheck.data.finding import Finding
from shardcheck.judge.cause import Cause, Diagnosis, Symptom


@dataclass
class _Draft:
    """A finding that can still take symptoms. With no diagnosis, it began as a symptom itself."""

    finding: Finding
    diagnosis: Diagnosis | None = None

    def explains(self, symptom: Symptom) -> bool:
        if symptom.headline == self.finding.headline:
            return True
        if self.diagnosis:
            return symptom.check in self.diagnosis.explains
        return symptom.severity == "error" and self.overlap(symptom) > 0

    def overlap(self, symptom: Symptom) -> int:
        return len(set(symptom.parameters) & set(self.finding.parameters))

    def unexplained(self, names: Iterable[str]) -> list[str]:
        """Which of a symptom's parameters still need an explanation after this one."""
        if self.diagnosis and self.diagnosis.is_local:
            return [name for name in names if name not in self.finding.parameters]
        return []

    def add(self, symptom: Symptom) -> None:
        found = self.finding
        if symptom.headline == found.headline:
            return
        self.finding = replace(
            found,
            symptoms=(*found.symptoms, f"{symptom.check}: {symptom.headline}"),
            traceback=found.traceback or symptom.traceback,
            step=symptom.step if found.step is None else found.step,
            rank=symptom.rank if found.rank is None else found.rank,
        )


def fold(
    diagnoses: Iterable[tuple[Cause, Diagnosis]], symptoms: Sequence[Symptom]
) -> list[Finding]:
    """One finding for each diagnosis, and for each symptom that nothing explains. Errors first.

    A symptom is listed under the error that explains it and shares most parameters with it.
    Warnings take no symptoms, since an error would be hidden under them.
    """
    drafts = [_Draft(_finding(cause, diagnosis), diagnosis) for cause, diagnosis in diagnoses]
    # The earliest symptom comes first, so that it heads the finding if no cause is known.
    for symptom in sorted(symptoms, key=lambda each: (each.is_consequence, each.step or 0)):
        errors = [draft for draft in drafts if draft.finding.severity == "error"]
        owners = [draft for draft in errors if draft.explains(symptom)]
        unexplained = list(symptom.parameters)
        for draft in owners:
            unexplained = draft.unexplained(unexplained)
        if symptom.is_consequence and errors:
            owners, unexplained = owners or errors, []
        if owners and not unexplained:
            max(owners, key=lambda draft: draft.overlap(symptom)).add(symptom)
        else:
            plain = {field.name: getattr(symptom, field.name) for field in fields(Finding)}
            drafts.append(_Draft(replace(Finding(**plain), parameters=tuple(unexplained))))
    return sorted((draft.finding for draft in drafts), key=lambda found: found.severity != "error")


def _finding(cause: Cause, diagnosis: Diagnosis) -> Finding:
    return Finding(
        diagnosis.check,
        diagnosis.severity,
        diagnosis.message,
        diagnosis.fix or cause.fix,
        cause.id,
        tuple(filter(None, diagnosis.parameters)),  # The root module's path is "".
        diagnosis.step,
        diagnosis.rank,
        location=diagnosis.location,
        stage=diagnosis.stage,
    )
