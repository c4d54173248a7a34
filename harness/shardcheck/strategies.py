"""Hypothesis strategies, for searching the ways in which a model of your own can be wrapped."""

import copy
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from hypothesis import strategies as st
from torch import nn

from shardcheck.parallel.wrapping import splitting_ties
from shardcheck.wrap_policy import WrapPolicy, tie_weights

__all__ = ["WrapPolicy", "wrap_policies"]

# These read their children's weights without calling them.
_OPAQUE = (nn.MultiheadAttention,)


def wrap_policies(
    model: nn.Module,
    *,
    world_size: int = 2,
    versions: Sequence[int] = (2, 1),
    precisions: Sequence[str] = ("fp32", "bf16"),
    exclude: Collection[str] = (),
) -> st.SearchStrategy[WrapPolicy]:
    """Policies that should train `model` correctly. It is only looked at, and may be on meta.

    No unit splits a tie, is a mere container, or matches a pattern in `exclude`.
    A failing policy shrinks towards FSDP2 in fp32, with the fewest units that show the fault.
    """
    model = _with_its_ties(model)
    paths = [path for path in _candidates(model) if not any(fnmatchcase(path, p) for p in exclude)]
    # A flat parameter is frozen or trainable as a whole.
    can_be_flat = all(parameter.requires_grad for parameter in model.parameters())
    divisors = [count for count in range(1, world_size) if world_size % count == 0] or [1]

    @st.composite
    def policies(draw: st.DrawFn) -> WrapPolicy:
        version, precision = draw(st.sampled_from(versions)), draw(st.sampled_from(precisions))
        chosen = draw(st.sets(st.sampled_from(paths))) if paths else set()
        return WrapPolicy(
            units=tuple(path for path in paths if path in chosen),
            version=version,
            precision=precision,
            reduce_in_fp32=precision != "fp32" and draw(st.booleans()),
            reshard_after_forward=not draw(st.booleans()),
            replicas=draw(st.sampled_from(divisors)),
            use_orig_params=not (version == 1 and can_be_flat and draw(st.booleans())),
        )

    return policies()


def _with_its_ties(model: nn.Module) -> nn.Module:
    """`to("meta")` and accelerate's `init_empty_weights` untie weights, so this ties a copy."""
    if not all(parameter.is_meta for parameter in model.parameters()):
        return model
    model = copy.deepcopy(model)
    tie_weights(model)
    return model


def _candidates(model: nn.Module) -> list[str]:
    opaque = (module for module in model.modules() if isinstance(module, _OPAQUE))
    uncalled = {
        part for module in opaque for child in module.children() for part in child.modules()
    }
    paths = {
        module: path
        for path, module in model.named_modules()
        if path
        and module not in uncalled
        and type(module).forward is not nn.Module.forward
        and next(module.parameters(), None) is not None
    }
    splitting = splitting_ties(paths, model)
    return [path for module, path in paths.items() if module not in splitting]
