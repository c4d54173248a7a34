"""With every cause rule off, do the findings still say where a fault begins?

    ci/venv python ci/benchmark_origins.py [FAULT ...]

It runs the catalogue's faults that make the runs differ, and exits 1 below nine in ten.
"""

import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from fixtures.faults import ENTRIES
from fixtures.scripts import check
from fixtures.scripts.catalogue import BY_SCRIPT
from fixtures.stages import STAGES
from shardcheck import api, verify

WORKERS = 2
TARGET = 0.9


@dataclass(frozen=True)
class WithoutRules:
    job: object

    @property
    def warm(self):
        return self.job.warm

    def run(self):
        from shardcheck.judge.catalogue import CAUSES

        CAUSES.clear()  # In the job's own fork.
        return self.job.run()


def switch_rules_off():
    run_job = api.run_job
    api.run_job = lambda job, on_progress: run_job(WithoutRules(job), on_progress)


def score(fault, label, report, names=None):
    assert not report.causes, report.causes
    if not (is_named := STAGES[fault].is_named(report, names)):
        found = [(each.stage, *each.parameters[:1]) for each in report.findings]
        print(f"Missed {label}: {STAGES[fault]}, and not {found}", file=sys.stderr)
    return STAGES[fault].stage or "a crash", is_named


def score_scenario(index):
    entry = ENTRIES[index]
    report = verify(entry.faulty())
    if report.exact and "fail" not in map(report.checks.get, ("updates-match", "completes")):
        # Under this version of FSDP, both runs have the fault.
        return None
    return score(entry.build.__name__, entry.id, report, entry.kit.family.NAMES)


def score_script(script, fault):
    return score(fault, fault, check(script, fault, fsdp_optional=True))


def main(chosen):
    faults = set(chosen or STAGES)
    with ProcessPoolExecutor(WORKERS, initializer=switch_rules_off) as pool:
        indices = [at for at, entry in enumerate(ENTRIES) if entry.build.__name__ in faults]
        results = [pool.submit(score_scenario, index) for index in indices]
        for script, names in BY_SCRIPT.items():
            results += [pool.submit(score_script, script, name) for name in faults & names.keys()]
        rows = defaultdict(Counter)
        for stage, is_named in filter(None, (result.result() for result in results)):
            rows[stage].update(runs=1, named=is_named)
    total = sum(rows.values(), Counter())
    print("| first wrong value | set-ups | stage and name right |\n| --- | --- | --- |")
    for stage, row in (*sorted(rows.items()), ("**all**", total)):
        print(f"| {stage} | {row['runs']} | {int(row['named'])} |")
    print(f"\nThey are variants of {len(faults)} faults.")
    return 0 if total["named"] >= TARGET * total["runs"] > 0 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
