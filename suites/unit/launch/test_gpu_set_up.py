"""What a rank does on a GPU, as far as a CPU can show it. suites/gpu runs the real thing."""

import functools
import multiprocessing
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

from fixtures.jobs import call_in_job
from fixtures.models import Decoder
from fixtures.sharding import Kit, training_step
from shardcheck import assert_parity
from shardcheck.fake_cuda.devices import wrap_gpu_indices
from shardcheck.launch import groups, on_gpu
from shardcheck.launch.placement import Placement
from shardcheck.programs.script.processes import note_spawned_children

GIB = 1 << 30


def in_a_job(test):
    """For a test that patches torch for the rest of its process."""

    @functools.wraps(test)
    def run():
        call_in_job(test)

    return run


def test_ranks_that_share_a_gpu_keep_their_local_ranks():
    placement = pickle.loads(pickle.dumps(Placement("nccl", 4, ("3",))))
    environments = [placement.environment(rank) for rank in range(4)]
    assert [each["LOCAL_RANK"] for each in environments] == ["0", "1", "2", "3"]
    assert {each["CUDA_VISIBLE_DEVICES"] for each in environments} == {"3"}
    assert len({each["NCCL_HOSTID"] for each in environments}) == 4
    assert placement.ranks_per_node == 2


@in_a_job
def test_the_index_of_a_shared_gpu_wraps_around():
    wrap_gpu_indices(2, ranks=4)
    assert torch.cuda.device_count() == 4
    assert torch._C._nn._parse_to("cuda:3")[0] == torch.device("cuda:1")
    assert torch.cuda.device(torch.device("cuda", 2)).idx == 0
    assert torch.cuda.device(-1).idx == -1
    with FakeTensorMode():
        assert torch.empty(1, device="cuda:3").device == torch.device("cuda:1")
        assert torch.empty(1).device == torch.device("cpu")
    seen = []
    torch._C._cuda_setDevice = seen.append
    torch.cuda.set_device(3)
    assert seen == [1]


@in_a_job
def test_a_worker_that_is_spawned_on_a_gpu_is_noted():
    notes = []
    note_spawned_children(notes.append)
    worker = multiprocessing.get_context("spawn").Process(target=int)
    worker.start()
    worker.join()
    assert "see no file that the script wrote" in notes[0]


@in_a_job
def test_attention_stays_on_the_math_backend():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def kernel():
        query = torch.randn(1, 2, 8, 8, requires_grad=True)
        return torch.nn.functional.scaled_dot_product_attention(query, query, query).grad_fn.name()

    assert "Flash" in kernel()
    on_gpu.use_math_attention()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert "Flash" not in kernel()


@pytest.mark.parametrize(
    ("error", "opened", "free", "is_automatic", "kind", "words"),
    [
        (None, 2, 15, True, None, ""),
        (None, 2, 3, True, "bad-gpu", "GPU 5 is busy: 3.0 GiB of 16.0 GiB are free"),
        (None, 2, 3, False, None, ""),
        (None, 2, 0, False, "bad-gpu", "GPU 5 is busy"),
        (None, 1, 15, True, "no-cuda", "as under MIG"),
        (
            "CUDA-capable device(s) is/are busy or unavailable\nFor debugging",
            2,
            15,
            True,
            "bad-gpu",
            "exclusive-process mode",
        ),
    ],
)
def test_a_rank_says_why_its_gpu_will_not_do(
    monkeypatch, error, opened, free, is_automatic, kind, words
):
    def set_device(index):
        if error:
            raise RuntimeError(error)

    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: opened, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GIB, 16 * GIB))
    ending = on_gpu.open_gpu(Placement("nccl", 2, ("4", "5"), is_demanded=not is_automatic), 1)
    assert (ending and ending.kind) == kind
    assert words in (ending.error if ending else "")


def test_full_tensor_works_without_the_coalesced_all_gather():
    def wrap(model):
        on_gpu.gather_tensors_one_by_one("CPU")
        whole = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        Kit().shard(model)
        with torch.profiler.profile() as profile:
            for name, weight in model.named_parameters():
                assert torch.equal(weight.full_tensor(), whole[name])
        if type(weight) is not torch.nn.Parameter:  # The reference's weights are whole already.
            assert "c10d::_allgather_base_" in {event.name for event in profile.events()}

    assert_parity(Kit().scenario(wrap=wrap, steps=1), device="cpu")


def test_our_own_cpu_tensors_stay_off_the_default_group():
    def build():
        for name in ("all_reduce", "all_gather_object", "broadcast"):
            setattr(dist, name, functools.partial(needing_a_group, getattr(dist, name)))
        return Decoder()

    def needing_a_group(collective, *args, group=None, **kwargs):
        assert group is not None, "a default group of NCCL alone would refuse this"
        return collective(*args, group=group, **kwargs)

    assert_parity(Kit().scenario(model=build, steps=1, joined=True), world_size=3, device="cpu")


def test_the_default_group_can_be_made_again_with_another_backend():
    def build():
        groups.remake_default_group("cpu:gloo")
        assert dist.get_backend() == "cpu:gloo"
        return Decoder()

    assert assert_parity(Kit().scenario(model=build, steps=1), device="cpu").exact


def test_the_program_can_switch_tf32_on_as_it_can_without_us():
    def build():
        torch.backends.fp32_precision = "tf32"
        assert torch.backends.cudnn.allow_tf32
        return Decoder()

    assert_parity(Kit().scenario(model=build, steps=1))
    assert Placement("nccl", 1, ("0",)).environment(0)["NVIDIA_TF32_OVERRIDE"] == "0"


def test_the_recorder_waits_for_a_reduce_scatter_that_backward_left_running(tmp_path):
    def step(loop):
        torch.cpu.synchronize = (tmp_path / f"{loop.index}-{os.getpid()}").touch
        loop.model.set_is_last_backward(loop.index == 0)
        training_step(loop)

    assert_parity(Kit().scenario(step=step, steps=2), device="cpu")
    assert [file.name[0] for file in tmp_path.iterdir()] == ["1", "1"]


@in_a_job
def test_the_reference_computes_on_the_units_device_and_keeps_offloaded_weights_on_the_cpu():
    from shardcheck.oracles.reference.replicas import Replica, Replicas
    from shardcheck.parallel.parameters import LocalParameter

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    replicas, layer = Replicas(rank=None), torch.nn.Linear(2, 2)
    dist.fsdp.fully_shard(
        layer,
        mesh=dist.init_device_mesh("cpu", (1,)),
        offload_policy=dist.fsdp.CPUOffloadPolicy(pin_memory=False),
    )
    (unit,) = replicas.units.values()
    unit.shell.core.device = torch.device("meta")  # The only other device that is always there.
    unit.move_to_storage_device()
    replica = Replica(LocalParameter([(layer, "weight")]), unit)
    replica.unshard()
    assert layer.weight.is_meta
    replica.reshard()
    assert layer.weight.is_cpu
