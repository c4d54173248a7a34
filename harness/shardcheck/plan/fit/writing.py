"""Writes a set-up as an accelerate YAML, and as the same in calls of `fully_shard`."""

from collections.abc import Iterator

from shardcheck.data.fit import Choice
from shardcheck.data.layout import Layout
from shardcheck.plan.fit.space import Cluster

_FSDP1_STRATEGIES = {
    # The key is (whether it is hybrid, whether it reshards).
    (False, True): "FULL_SHARD",
    (False, False): "SHARD_GRAD_OP",
    (True, True): "HYBRID_SHARD",
    (True, False): "HYBRID_SHARD_ZERO2",
}
_TORCH_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}


def as_config(choice: Choice, cluster: Cluster, precision: str | None) -> str:
    lines = [
        "compute_environment: LOCAL_MACHINE",
        "distributed_type: FSDP",
        f"mixed_precision: {precision if precision in _TORCH_DTYPES else repr('no')}",
        f"num_machines: {cluster.nodes}",
        f"num_processes: {cluster.ranks}",
    ]
    if cluster.nodes > 1:
        lines += [
            "# On each node, launch with its --machine_rank, and the first node's",
            "# --main_process_ip and --main_process_port.",
            "machine_rank: 0",
            "rdzv_backend: static",
        ]
    lines += ["fsdp_config:", *(f"  fsdp_{line}" for line in _fsdp_settings(choice, cluster))]
    if choice.version == 2 and choice.replicas * cluster.cp * cluster.tp > 1:
        sizes = {"dp_replicate": choice.replicas, "dp_shard": choice.shards // cluster.cp}
        sizes |= {"cp": cluster.cp, "tp": cluster.tp}
        lines.append("parallelism_config:")
        lines += [f"  parallelism_config_{name}_size: {size}" for name, size in sizes.items()]
    return "\n".join(lines) + "\n"


def _fsdp_settings(choice: Choice, cluster: Cluster) -> Iterator[str]:
    if choice.version == 2:
        yield "version: 2"
        yield f"reshard_after_forward: {str(choice.reshard).lower()}"
    else:
        yield f"sharding_strategy: {_FSDP1_STRATEGIES[choice.replicas > 1, choice.reshard]}"
        yield "use_orig_params: true"
        yield "sync_module_states: true"
    yield f"auto_wrap_policy: {'TRANSFORMER_BASED_WRAP' if choice.classes else 'NO_WRAP'}"
    if choice.classes:
        yield f"transformer_layer_cls_to_wrap: {','.join(choice.classes)}"
    yield f"activation_checkpointing: {str(choice.checkpointing).lower()}"
    yield f"offload_params: {str(choice.offload).lower()}"
    yield f"cpu_ram_efficient_loading: {str(cluster.tp == 1).lower()}"
    yield "state_dict_type: SHARDED_STATE_DICT"


def as_code(choice: Choice, cluster: Cluster, precision: str | None, layout: Layout) -> str:
    """It shards a variable `model`. `layout` has the units that accelerate adds of itself."""
    lines = ["import torch", "from torch.distributed import fsdp, init_device_mesh"]
    if choice.checkpointing:
        module = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
        lines.append(f"from {module} import checkpoint_wrapper")
    lines += ["", *_mesh(choice, cluster), 'options = {"mesh": mesh}']
    if dtype := _TORCH_DTYPES.get(precision or ""):
        lines += [
            f'options["mp_policy"] = fsdp.MixedPrecisionPolicy({dtype}, {dtype})',
            "for parameter in model.parameters():",
            "    if parameter.requires_grad:  # Master weights.",
            "        parameter.data = parameter.data.float()",
        ]
    if choice.offload:
        lines.append('options["offload_policy"] = fsdp.CPUOffloadPolicy()')
    if choice.classes:
        lines += [
            "for name, module in reversed(list(model.named_modules())):",
            f"    if type(module).__name__ in {list(choice.classes)}:".replace("'", '"'),
        ]
        if choice.checkpointing:
            lines.append("        model.set_submodule(name, module := checkpoint_wrapper(module))")
        lines.append(f"        {_call('module', choice.reshard)}")
    for unit in layout.units if choice.version == 2 else ():
        if unit.modules != ("",) and unit.kind not in choice.classes:
            modules = ", ".join(map(_attribute, unit.modules))
            reshards = unit.settings.strategy in ("FULL_SHARD", "HYBRID_SHARD")
            lines.append(_call(f"[{modules}]" if unit.modules[1:] else modules, reshards))
    return "\n".join([*lines, "fsdp.fully_shard(model, **options)"]) + "\n"


def _mesh(choice: Choice, cluster: Cluster) -> Iterator[str]:
    sizes = {"replicate": choice.replicas, "shard": choice.shards, "tp": cluster.tp}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    names = str(tuple(sizes)).replace("'", '"')
    yield f'mesh = init_device_mesh("cuda", {tuple(sizes.values())}, mesh_dim_names={names})'
    if cluster.tp > 1:
        yield '# Split the model over mesh["tp"] here, with parallelize_module.'
        yield "mesh = mesh[mesh.mesh_dim_names[:-1]]"
    if cluster.cp > 1:
        yield f"# Each {cluster.cp} neighbouring shards share a batch: see context_parallel."


def _call(argument: str, reshards: bool) -> str:
    return f"fsdp.fully_shard({argument}, reshard_after_forward={reshards}, **options)"


def _attribute(path: str) -> str:
    is_plain = all(name.isidentifier() for name in path.split("."))
    return f"model.{path}" if is_plain else f'model.get_submodule("{path}")'
