"""What transformers keeps private: the kernels of a config, and the layers of a model."""

from torch import nn
from transformers import PreTrainedConfig

_CHOICES = ("attn_implementation", "experts_implementation")
_IN_PLAIN_TORCH = ("eager", "sdpa", "batched_mm", "grouped_mm")


def no_split_classes(model: nn.Module) -> set[str]:
    """The classes that accelerate wraps when a config names none."""
    listed = getattr(model, "_no_split_modules", None) or ()
    return {type(module).__name__ for module in model.modules()}.intersection(listed)


def plain_kernels(config: PreTrainedConfig) -> dict[str, str]:
    """As arguments for a new config, since `to_dict` leaves them out."""
    return {name: kernel for name, kernel in _kernels(config).items() if kernel in _IN_PLAIN_TORCH}


def foreign_kernels(config: PreTrainedConfig) -> dict[str, str]:
    """Those that need a GPU, a package, or code from the Hub."""
    return dict(_kernels(config).items() - plain_kernels(config).items())


def drop_foreign_kernels(config: PreTrainedConfig) -> None:
    for name in foreign_kernels(config):
        setattr(config, f"_{name}", None)


def _kernels(config: PreTrainedConfig) -> dict[str, str]:
    return {name: kernel for name in _CHOICES if (kernel := getattr(config, f"_{name}", None))}
