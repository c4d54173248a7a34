"""Times `shardcheck memory` against torch's FSDPMemTracker, 70B on 512 ranks, and `fit`.

    ci/venv python ci/benchmark_memory.py [--accuracy | --fit]

Each timing is a fresh process, imports included. With --fit, only `fit` is timed.
Exits 1 if a target is missed. With --accuracy, it prints the table of docs/memory.md instead.
"""

import argparse
import contextlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

RANKS, TOKENS, REPEATS = 8, 4096, 3
MOST_REAL_BYTES = 3e9
MOST_SECONDS_TO_FIT = 120
ROOT = Path(__file__).parent.parent
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    real_bytes: int
    """Resident in all its processes at once; pages that they share are counted in each."""
    stdout: str
    stderr: str


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(*arguments: object) -> Run:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start, cpu_before, peak = time.perf_counter(), cpu_seconds_of_children(), 0
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        stdout.seek(0), stderr.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(stdout.read() + stderr.read())
        return Run(
            seconds, cpu_seconds_of_children() - cpu_before, peak, stdout.read(), stderr.read()
        )


def predict(folder: Path, *flags: object) -> tuple[Run, int]:
    report = folder / "report.json"
    result = run("-m", "shardcheck", "memory", "--load", "meta", "--json", report, *flags)
    return result, json.loads(report.read_text())["memory"]["peak_bytes"]


def track_by_hand() -> int:
    import torch
    import torch.distributed as dist
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import LlamaConfig, LlamaForCausalLM

    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(use_cache=False))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device="cpu")
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.zeros(1, TOKENS, dtype=torch.long)
        with FSDPMemTracker(model, optimizer) as tracker:
            for _ in range(2):
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def keeps_up_with_the_tracker(folder: Path) -> bool:
    ours, theirs = [], []
    for _ in range(REPEATS):
        result, peak = predict(folder, "--model", "llama", "-n", RANKS, "--seq-len", TOKENS)
        ours.append(result.seconds)
        theirs.append((by_hand := run(__file__, "--by-hand")).seconds)
    print(f"7B on {RANKS} ranks, {TOKENS} tokens, median of {REPEATS}:")
    for name, times, nbytes in (
        ("shardcheck memory", ours, peak),
        ("FSDPMemTracker", theirs, int(by_hand.stdout)),
    ):
        print(f"  {name:18} {statistics.median(times):5.1f} s, predicts {nbytes / 2**30:.1f} GiB")
    return statistics.median(ours) <= statistics.median(theirs)


def takes_70b_in_little_memory(folder: Path) -> bool:
    (folder / "config.json").write_text(json.dumps(LLAMA_70B))
    flags = ("-n", 512, "--seq-len", 8192, "--precision", "bf16", "--checkpointing")
    result, peak = predict(folder, "--model", folder, *flags)
    stages = result.stderr.splitlines()
    print(f"70B on 512 ranks: {result.seconds:.1f} s, predicts {peak / 2**30:.1f} GiB")
    print(f"  real memory: {result.real_bytes / 1e9:.2f} GB\n  progress: {'; '.join(stages)}")
    return result.real_bytes < MOST_REAL_BYTES and any("step 2" in stage for stage in stages)


def fits_quickly(folder: Path) -> bool:
    """The file that `fit` writes must also pass `memory --config` and `verify --config`."""
    (folder / "config.json").write_text(json.dumps({**LLAMA_70B, "torch_dtype": "bfloat16"}))
    questions = {
        "Qwen2.5-7B, 16,384 tokens, 8 ranks": (
            ROOT / "fixtures/forum/qwen2.5-7b",
            16384,
            8,
            "fp32",
        ),
        "Llama 70B, 8,192 tokens, 64 ranks": (folder, 8192, 64, "bf16"),
    }
    config, report, is_met = folder / "fit.yaml", folder / "fit.json", True
    for name, (model, tokens, ranks, precision) in questions.items():
        job = ("--model", model, "--seq-len", tokens, "--limit", "80GiB")
        flags = ("-n", ranks, "--precision", precision, "--out", config, "--json", report)
        result = run("-m", "shardcheck", "fit", *job, *flags)
        chosen = json.loads(report.read_text())["fit"]["chosen"]
        run("-m", "shardcheck", "memory", *job, "--config", config, "--json", report)
        run("-m", "shardcheck", "verify", "--model", model, "--config", config)
        is_confirmed = (
            json.loads(report.read_text())["memory"]["peak_bytes"] == chosen["peak_bytes"]
        )
        print(f"fit, {name}, {precision}: {chosen['peak_bytes'] / 2**30:.1f} GiB")
        print(f"  {result.seconds:.1f} s, {result.cpu_seconds:.1f} CPU-seconds", end=", ")
        print(f"{result.real_bytes / 1e9:.2f} GB; confirmed by memory and verify: {is_confirmed}")
        is_met &= is_confirmed and result.seconds < MOST_SECONDS_TO_FIT
        is_met &= result.real_bytes < MOST_REAL_BYTES
    return is_met


def print_accuracy(folder: Path) -> None:
    sys.path.insert(0, str(ROOT))
    from fixtures import memory_setups as setups

    def show(name: str, predicted: int, measured: int) -> None:
        print(f"| {name} | {predicted:,} | {measured:,} | {predicted / measured - 1:+.2%} |")

    print("| Set-up | Predicted, bytes | Measured, bytes | Error |\n| --- | ---: | ---: | ---: |")
    for name, setup in setups.SETUPS.items():
        show(name, *setups.compare(setup, on="cpu"))
    for name, flags in setups.MODEL_FLAGS.items():
        if flags.get("weights") != "4bit" or find_spec("bitsandbytes"):
            show(f"`--model`, {name}", *setups.compare_model(flags, folder))
    for name in setups.SCRIPTS:
        show(f"A script, {name}", *setups.compare_script(name))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--accuracy", action="store_true")
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--by-hand", action="store_true", help="only run FSDPMemTracker")
    arguments = parser.parse_args()
    if arguments.accuracy:
        with tempfile.TemporaryDirectory() as folder:
            print_accuracy(Path(folder))
    elif arguments.by_hand:
        print(track_by_hand())
    else:
        with tempfile.TemporaryDirectory() as folder:
            targets = (keeps_up_with_the_tracker, takes_70b_in_little_memory, fits_quickly)
            targets = targets[-1:] if arguments.fit else targets
            missed = [target.__name__ for target in targets if not target(Path(folder))]
        print(f"Missed: {', '.join(missed)}" if missed else "All targets are met.")
        return bool(missed)
    return 0


if __name__ == "__main__":
    sys.exit(main())
