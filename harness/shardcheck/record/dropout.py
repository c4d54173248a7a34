"""For the runs that compare tensors of different shapes, whose dropout masks cannot be equal."""

from torch.nn import functional

from shardcheck.patching import converting, patch, returning

_DROPOUTS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)


def switch_off_dropout() -> None:
    """Eval mode would miss a functional dropout, and change more than dropout."""
    for name in _DROPOUTS:
        patch(functional, name, lambda _, input, *args, **kwargs: input)
    patch(functional, "scaled_dot_product_attention", converting(4, "dropout_p", returning(0.0)))
