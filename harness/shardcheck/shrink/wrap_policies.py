"""Makes a size-based wrap policy choose its units on the full-size model."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy, size_based_auto_wrap_policy

from shardcheck.errors import reason_of
from shardcheck.parallel import wrapping
from shardcheck.patching import Function, patched, when_imported
from shardcheck.shrink.shrinker import Shrinker


def wrap_as_at_full_size(shrinker: Shrinker) -> None:
    def chosen(root: nn.Module, choose: Callable[[nn.Module], wrapping.Paths]) -> set[nn.Module]:
        units: set[nn.Module] = set()
        for module in root.modules():
            if module not in shrinker.full_sizes:
                continue
            try:
                full = shrinker.at_full_size(module)
            except Exception as error:  # A user's constructor may need real values.
                shrinker.note(
                    f"The size-based wrap policy saw only the tiny {type(module).__name__}, since "
                    f"the real one cannot be built on the meta device: {reason_of(error)}"
                )
            else:
                units |= wrapping.modules_at(choose(full), module)
                shrinker.note("The size-based wrap policy chose its units on the full-size model.")
        return units

    @patched(FullyShardedDataParallel, "__init__")
    def wrap(original: Function, wrapper: Any, module: nn.Module, *args: Any, **kw: Any) -> None:
        policy = kw.get("auto_wrap_policy")
        if policy and _is_by_size(policy):
            units = chosen(module, lambda full: wrapping.paths_by_policy(full, policy))
            by_path = functools.partial(lambda_auto_wrap_policy, lambda_fn=units.__contains__)
            kw["auto_wrap_policy"] = by_path if units else policy
        original(wrapper, module, *args, **kw)

    def patch_accelerate(fsdp_utils: Any) -> None:
        if not any(name.startswith("fsdp2_") for name in vars(fsdp_utils)):
            return  # FSDP2 is new in accelerate 1.6.

        @patched(fsdp_utils, "fsdp2_prepare_auto_wrap_policy")
        def prepare(original: Function, plugin: Any, model: nn.Module) -> Any:
            policy = original(plugin, model)
            if not _is_by_size(plugin.auto_wrap_policy):
                return policy
            units = chosen(model, lambda full: wrapping.paths_where(full, policy))
            return units.__contains__ if units else policy

    when_imported("accelerate.utils.fsdp_utils", patch_accelerate)


def _is_by_size(policy: object) -> bool:
    return getattr(policy, "func", policy) is size_based_auto_wrap_policy
