"""Says what a config really sets, and what a local run changes or leaves out."""

from collections.abc import Iterator, Mapping

from shardcheck.data.parallelism import describe_mesh
from shardcheck.data.quantities import counted
from shardcheck.hf.config import trainer
from shardcheck.hf.config.document import Document
from shardcheck.hf.config.formats import ConfigFormat
from shardcheck.hf.config.launch_config import Mesh, mesh_of
from shardcheck.hf.config.settings import NO_WRAP, SIZE_WRAP, Data, Settings

_SHOWN = (
    "use_orig_params",
    "backward_prefetch",
    "forward_prefetch",
    "sync_module_states",
    "cpu_ram_efficient_loading",
    "activation_checkpointing",
    "state_dict_type",
)
_OTHER_PARALLELISM = {"tp": "tensor", "cp": "context", "sp": "sequence"}


def effective_settings(fmt: ConfigFormat, settings: Settings) -> Iterator[str]:
    if settings.version is None:
        yield f"{fmt.library} reads this config with FSDP off ({fmt.release})."
        return
    precision = "fp32" if settings.precision == "no" else f"{settings.precision} mixed precision"
    yield (
        f"{fmt.library} reads this config as FSDP{settings.version}, {settings.strategy}, "
        f"{_wrapping(settings)}, {precision} ({fmt.release})."
    )
    details = {"offload": settings.offload, **settings.details}
    if settings.version == 1:
        details["backward_prefetch"] = details["backward_prefetch"] or "NO_PREFETCH"
    names = ("offload", *_SHOWN, "ignored_modules")
    shown = [f"{name}={_word(details[name])}" for name in names if details.get(name) is not None]
    yield f"Its other settings: {', '.join(shown)}."


def assumed_fsdp_string() -> Iterator[str]:
    if trainer.needs_fsdp_string():
        yield (
            "This Trainer takes the strategy, offload and wrapping from its fsdp string, "
            f"for which {trainer.usual_fsdp()!r} was assumed."
        )


def missing_version(data: Data, settings: Settings) -> Iterator[str]:
    if settings.version == 2 and "version" not in trainer.as_loaded(data):
        yield "The file has no `version`. If it was written for transformers 4, it meant FSDP1."


def _wrapping(settings: Settings) -> str:
    if settings.wrap_policy == NO_WRAP:
        return NO_WRAP
    if settings.wrap_policy != SIZE_WRAP:
        classes = ", ".join(settings.classes) or "the model's _no_split_modules"
        return f"{settings.wrap_policy} of {classes}"
    if settings.min_params:
        return f"{SIZE_WRAP} from {settings.min_params:,} parameters"
    return f"{SIZE_WRAP} with min_num_params 0, which switches wrapping off"


def _word(value: object) -> str:
    return value if isinstance(value, str) else str(bool(value)).lower()


def scaling(settings: Settings, mesh: Mesh, ranks: int) -> Iterator[str]:
    """How the config's ranks and machines differ from the `ranks` local ones."""
    asked, here = mesh_of(settings), mesh.on(ranks)
    local = f"{counted(ranks, 'local rank')}{_in_brackets(here)}"
    if settings.ranks is None:
        yield f"The config leaves the number of ranks open; it is checked on {local}."
    elif settings.ranks != ranks or settings.machines > 1:
        machines = counted(settings.machines, "machine")
        yield (
            f"The config is for {counted(settings.ranks, 'rank')} on {machines}"
            f"{_in_brackets(asked)}; it is checked on {local}. Its addresses are not used."
        )
    for name in ("cp", "tp"):
        if mesh.sizes[name] > 1 and here.sizes[name] == 1:
            needed = mesh.scaled_down().ranks
            yield f"Not exercised: {_named(name, settings)}. The whole mesh takes {needed} ranks."
    if asked.data.replicas > 1 and here.data.replicas == 1 and here.data.ranks < ranks:
        yield f"That leaves one replica: the whole mesh takes {mesh.scaled_down().ranks} ranks."
    elif asked.data.replicas > 1 and here.data.replicas == 1:
        yield "That leaves one replica: hybrid sharding takes an even number of ranks, at least 4."
    elif asked.data.replicas == 1 and settings.strategy.startswith("HYBRID"):
        yield f"On one machine {settings.strategy} has one replica, so nothing is replicated."


def _in_brackets(mesh: Mesh) -> str:
    if mesh.cp * mesh.tp > 1:
        return f" ({describe_mesh({name: size for name, size in mesh.sizes.items() if size > 1})})"
    replicas, shards = mesh.data
    return f" ({replicas} replicas of {shards} shards)" if replicas > 1 else ""


def _named(dimension: str, settings: Settings) -> str:
    word = _OTHER_PARALLELISM[dimension]
    return f"{word} parallelism ({dimension}_size {settings.mesh[dimension]})"


def left_out(settings: Settings, obstacles: Mapping[str, str]) -> Iterator[str]:
    """The features that no local run exercises. `obstacles` say why of the mesh's dimensions."""
    for dimension, reason in obstacles.items():
        yield f"Not exercised: {_named(dimension, settings)}, because {reason}."
    details = settings.details
    skipped = [_named("sp", settings)] if settings.mesh.get("sp", 1) > 1 else []
    if (backend := details.get("accelerate_dynamo_backend", "NO")) != "NO":
        skipped.append(f"torch.compile ({str(backend).lower()})")
    if settings.precision == "fp8":
        skipped.append("fp8 (bf16 is used instead)")
    if "accelerate_cpu_affinity" in details:
        skipped.append("CPU affinity")
    if skipped:
        yield f"Not exercised: {', '.join(skipped)}."


def needing_gpus(settings: Settings) -> Iterator[str]:
    on_gpus = ["the fp16 loss scaler"] if settings.precision == "fp16" else []
    if settings.offload:
        on_gpus.append("offloading parameters to the CPU")
    if settings.details.get("activation_checkpointing_offload"):
        on_gpus.append("offloading activations to the CPU")
    if on_gpus:
        yield f"Not exercised unless the ranks have GPUs: {', '.join(on_gpus)}."


def encoding(document: Document, library: str) -> Iterator[str]:
    """Warns of an encoding that shardcheck reads but the library does not."""
    saved_as = document.encoding or "a legacy encoding such as CP1252"
    # PyYAML skips UTF-8's byte-order mark, and `json` does not.
    if saved_as == "utf-8" or (saved_as == "utf-8-sig" and not document.is_json):
        return
    name = saved_as.replace("utf", "UTF").replace("-sig", " with a byte-order mark")
    yield (
        f"{document.path} is saved as {name}, which {library} itself "
        "cannot open: save it as plain UTF-8 before you launch."
    )
