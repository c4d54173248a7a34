"""The attention and expert kernels that a config selects, which transformers keeps private."""

from transformers import PretrainedConfig

_CHOICES = ("attn_implementation", "experts_implementation")
_IN_PLAIN_TORCH = ("eager", "sdpa", "batched_mm", "grouped_mm")


def plain_kernels(config: PretrainedConfig) -> dict[str, str]:
    """The kernels in plain torch, as arguments for a new config: `to_dict` leaves them out."""
    return {name: kernel for name, kernel in _kernels(config).items() if kernel in _IN_PLAIN_TORCH}


def foreign_kernels(config: PretrainedConfig) -> dict[str, str]:
    """The kernels that need a GPU, another package, or code from the Hub."""
    return dict(_kernels(config).items() - plain_kernels(config).items())


def drop_foreign_kernels(config: PretrainedConfig) -> None:
    for name in foreign_kernels(config):
        setattr(config, f"_{name}", None)


def _kernels(config: PretrainedConfig) -> dict[str, str]:
    chosen = {name: getattr(config, f"_{name}", None) for name in _CHOICES}
    return {name: kernel for name, kernel in chosen.items() if kernel}
