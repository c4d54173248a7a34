"""One finding for each cause, with its symptoms under it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

from shardcheck.data.finding import Finding
from shardcheck.judge.cause import Cause, Diagnosis, Symptom


@dataclass
class _Case:
    finding: Finding
    diagnosis: Diagnosis | None = None

    def accounts_for(self, symptom: Symptom) -> bool:
        if self.diagnosis:
            return symptom.check in self.diagnosis.explains
        return symptom.severity == "error" and self.overlap(symptom) > 0

    def overlap(self, symptom: Symptom) -> int:
        return len(set(symptom.parameters) & set(self.finding.parameters))

    def leaves(self, names: Iterable[str]) -> list[str]:
        is_local = self.diagnosis is not None and self.diagnosis.is_local
        return [name for name in names if is_local and name not in self.finding.parameters]

    def add(self, symptom: Symptom) -> None:
        found = self.finding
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
    """Errors first. A symptom that no cause accounts for stands by itself, with no guess."""
    cases = [_Case(_finding(cause, diagnosis), diagnosis) for cause, diagnosis in diagnoses]
    for symptom in sorted(symptoms, key=lambda each: (each.is_consequence, each.step or 0)):
        errors = [case for case in cases if case.finding.severity == "error"]
        owners = [case for case in errors if case.accounts_for(symptom)]
        left = list(symptom.parameters)
        for case in owners:
            left = case.leaves(left)
        if symptom.is_consequence and errors:
            owners, left = owners or errors, []
        if owners and not left:
            max(owners, key=lambda case: case.overlap(symptom)).add(symptom)
        else:
            plain = {field.name: getattr(symptom, field.name) for field in fields(Finding)}
            cases.append(_Case(replace(Finding(**plain), parameters=tuple(left))))
    return sorted((case.finding for case in cases), key=lambda found: found.severity != "error")


def _finding(cause: Cause, diagnosis: Diagnosis) -> Finding:
    return Finding(
        diagnosis.check,
        diagnosis.severity,
        diagnosis.message,
        diagnosis.fix or cause.fix,
        cause.id,
        tuple(filter(None, diagnosis.parameters)),  # The root has no name.
        diagnosis.step,
        diagnosis.rank,
        location=diagnosis.location,
    )
