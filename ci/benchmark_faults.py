"""Runs the whole fault catalogue, each fault's fixed twin, and every correct set-up.

    ci/venv python ci/benchmark_faults.py [--one-variant | CAUSE ...]

With --one-variant, each scenario's fault runs on one model and one version of FSDP, in turn.
Exits 1 unless every fault is caught and named, and there is no false alarm.
"""

import math
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from fixtures.correct import SET_UPS
from fixtures.faults import ENTRIES
from fixtures.scripts import check
from fixtures.scripts.catalogue import BY_SCRIPT
from fixtures.sharding import Kit
from fixtures.stages import STAGES
from shardcheck import verify

COLUMNS = ("faults", "caught", "cause right", "false alarms on twins", "caught by loss alone")
LOSS_RTOL = 1e-3
WORKERS = 2


def loss_alone_objects(report):
    """A test that compares only the loss curves also notices a crash, a hang or a NaN."""
    pairs = zip(report.fsdp_loss, report.reference_loss, strict=False)
    return report.checks["completes"] == "fail" or any(
        None in pair or not math.isclose(*pair, rel_tol=LOSS_RTOL) for pair in pairs
    )


def is_alarm(name, report):
    if alarm := bool(report.findings or not report.ok):
        print(f"False alarm on {name}\n{report}", file=sys.stderr)
    return alarm


def is_labelled(fault, report):
    """`benchmark_origins.py` must know each fault that makes the runs differ."""
    differs = any(distance > 1 for row in report.differences.values() for distance in row)
    if differs and fault not in STAGES:
        print(f"{fault} makes the runs differ, and is not in fixtures/stages.py", file=sys.stderr)
    return not differs or fault in STAGES


def score_fault(index):
    entry = ENTRIES[index]
    report, twin = verify(entry.faulty()), verify(entry.fixed())
    caught, named = entry.is_caught(report), entry.is_named(report)
    named &= is_labelled(entry.build.__name__, report)
    if not (caught and named):
        print(f"Missed {entry.id}\n{report}", file=sys.stderr)
    scores = 1, caught, named, is_alarm(entry.id, twin), loss_alone_objects(report)
    return f"`{entry.cause}`", dict(zip(COLUMNS, scores, strict=True))


def score_script(script, name, expected):
    report, twin = (check(script, name, *flags, fsdp_optional=True) for flags in ([], ["--fixed"]))
    if not (named := expected.is_named(report) & is_labelled(name, report)):
        print(f"Missed {name}\n{report}", file=sys.stderr)
    scores = 1, bool(report.findings), named, is_alarm(name, twin), loss_alone_objects(report)
    return f"`{script}`", dict(zip(COLUMNS, scores, strict=True))


def score_correct(name):
    build, version = SET_UPS[name]
    return is_alarm(name, verify(build(Kit(version=version))))


def one_variant_of_each():
    variants = defaultdict(list)
    for index, entry in enumerate(ENTRIES):
        variants[entry.build].append(index)
    return [indices[turn % len(indices)] for turn, indices in enumerate(variants.values())]


def main(causes):
    chosen = [index for index, entry in enumerate(ENTRIES) if not causes or entry.cause in causes]
    if causes == ["--one-variant"]:
        chosen, causes = one_variant_of_each(), []
    rows, total = defaultdict(Counter), Counter()
    with ProcessPoolExecutor(WORKERS) as pool:
        results = [pool.submit(score_fault, index) for index in chosen]
        for script, faults in {} if causes else BY_SCRIPT.items():
            results += [pool.submit(score_script, script, *fault) for fault in faults.items()]
        for row, scores in (result.result() for result in results):
            rows[row].update(scores)
            total.update(scores)
        alarms = list(pool.map(score_correct, () if causes else SET_UPS))
    print(f"| cause | {' | '.join(COLUMNS)} |\n|{' --- |' * (len(COLUMNS) + 1)}")
    for name, row in (
        *sorted(rows.items(), key=lambda row: (".py" in row[0], row[0])),
        ("**all**", total),
    ):
        print(f"| {name} | {' | '.join(str(int(row[column])) for column in COLUMNS)} |")
    print(f"\nFalse alarms on {len(alarms)} further correct set-ups: {sum(alarms)}.")
    is_perfect = 0 < total["faults"] == total["caught"] == total["cause right"]
    return 0 if is_perfect and not (total["false alarms on twins"] or any(alarms)) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
