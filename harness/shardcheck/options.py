"""How a check is run, whatever it checks, and the workload of a memory prediction."""

from dataclasses import dataclass
from typing import Literal, get_args

from shardcheck.errors import BadInput

Backend = Literal["auto", "gloo", "nccl"]
Device = Literal["auto", "cpu", "cuda"]
Load = Literal["auto", "device", "meta"]
WEIGHTS = ("auto", "fp32", "bf16", "fp16", "4bit")
OPTIMIZERS = ("adamw", "adamw-fused", "adamw-8bit", "sgd", "sgd-momentum")

MAX_RANKS = 16
MAX_STEPS = 10_000
GPUS_PER_NODE = 8
DEFAULT_STEPS = 8
DEFAULT_TIMEOUT = 300.0
OWN_BACKEND = "auto"
"""For `Options.compile`: the back end that the program names, but aot_eager for inductor."""


@dataclass(frozen=True)
class Options:
    """`world_size` and `steps` override the target's own, unless they are None."""

    world_size: int | None = None
    steps: int | None = None
    backend: Backend = "auto"
    device: Device = "auto"
    timeout: float = DEFAULT_TIMEOUT
    strict: bool = False
    gpu_name: str | None = None
    """What `torch.cuda.get_device_name()` answers where a CPU stands in for the GPU."""
    fsdp_optional: bool = False
    """DDP or hand-written parallelism in place of FSDP is not a fault."""
    compile: str | bool | None = None
    """The back end with which the FSDP run really compiles. With None it runs eagerly.
    True becomes `OWN_BACKEND`, and False None."""
    plain_plan: bool = False
    """Plan a named model as baselines of version 1 have it: in fp32, whatever the dtype of its
    checkpoint, and without the tensor parallelism of its config."""

    def __post_init__(self) -> None:
        if self.world_size is not None:
            require_count("ranks", self.world_size)
        if self.steps is not None:
            require_count("steps", self.steps, MAX_STEPS)
        for name, choices in (("backend", get_args(Backend)), ("device", get_args(Device))):
            if (value := getattr(self, name)) not in choices:
                raise BadInput(f"{value!r} is not a {name}.", f"choose from {', '.join(choices)}.")
        if self.backend == "nccl" and self.device == "cpu":
            raise BadInput("NCCL cannot run on the CPU.", "choose the gloo backend, or cuda.")
        if not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise BadInput(f"The timeout is {self.timeout!r}.", "give it in seconds, above 0.")
        if isinstance(self.compile, bool):
            object.__setattr__(self, "compile", OWN_BACKEND if self.compile else None)
        elif self.compile is not None and not (self.compile and isinstance(self.compile, str)):
            raise BadInput(
                f"{self.compile!r} is not the name of a back end of torch.compile.",
                "give a name such as aot_eager or inductor, or give none.",
            )

    @property
    def demands_gpus(self) -> bool:
        return self.backend == "nccl" or self.device == "cuda"

    @property
    def demands_cpu(self) -> bool:
        return not self.demands_gpus and (self.backend == "gloo" or self.device == "cpu")


def require_count(what: str, value: object, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise BadInput(f"The number of {what} is {value!r}.", "give a whole number of at least 1.")
    if most is not None and value > most:
        raise BadInput(f"{value:,} {what} are more than a check runs.", f"use at most {most:,}.")


@dataclass(frozen=True)
class Workload:
    """What is run, and how the model gets onto the GPU."""

    seq_len: int | None = None
    batch_size: int | None = None
    checkpointing: bool = False
    forward_only: bool = False
    eval: bool = False
    unpadded: bool = False
    """No sequence is padded, so transformers needs no attention mask."""
    load: Load = "auto"
    """`device`: whole, before it is wrapped. `meta`: one unit at a time."""
    cpu_kernels: bool = False
    """Predict with the CPU's dropout and optimizer kernels, to compare with a measured CPU run."""

    def __post_init__(self) -> None:
        if self.seq_len is not None:
            require_count("tokens in a sequence", self.seq_len, 2**24)
        if self.batch_size is not None:
            require_count("examples in a batch", self.batch_size, 2**20)
        if self.load not in get_args(Load):
            raise BadInput(f"{self.load!r} is not a way to load.", "choose device, meta or auto.")
