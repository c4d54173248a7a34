"""The parity test that ci/benchmark_speed.py times, written the way its peers write one.

Under torchrun, `parity.py REPEATS SIZE STEPS` runs it and prints each repeat's seconds. With 0
repeats it prints how much a rank's memory grows, with FSDP and without.
"""

import json
import resource
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {
    # Vocabulary, width and layers.
    "tiny": (128, 32, 2),
    "deep": (128, 32, 23),
    "1M": (1024, 128, 3),
    "10M": (4096, 320, 5),
    "124M": (7168, 768, 12),
}


def build(size):
    vocabulary, width, layers = SIZES[size]
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, use_cache=False, **shape, **heads))


def shard(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def batch(generator):
    return torch.randint(128, (4, 16), generator=generator)


def loss(model, tokens):
    return model(tokens, labels=tokens).loss


def train(wrap, size, steps):
    torch.manual_seed(0)
    model = wrap(build(size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    generator, losses = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(steps):
        (value := loss(model, batch(generator))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
    return losses


def parity(size="tiny", steps=8):
    run = partial(train, size=size, steps=steps)
    torch.testing.assert_close(run(shard), run(torch.nn.parallel.DistributedDataParallel))


def scenario():
    from shardcheck import Scenario

    return Scenario(partial(build, "tiny"), shard, batch, loss)


def peak_memory():
    """Of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def main(repeats, size, steps):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    seconds, before, grown = [], peak_memory(), []
    if repeats == 0:  # Memory alone: with FSDP, then without, which needs more.
        for wrap in (
            shard,
            partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True),
        ):
            train(wrap, size, steps)
            grown.append(peak_memory() - before)
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        parity(size, steps)
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(json.dumps(seconds or grown))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
