"""Which quantisation a tiny model gets. Its weights are random, and are packed as they load."""

from collections.abc import Callable
from typing import Any

QUANTISED = "quantization_config"
_NO_FAULTS = "--shrink left the model unquantised, so faults of quantisation are not seen."


def quantising(
    wanted: Any, bitsandbytes_config: Any, note: Callable[[str], None], left_out: str = _NO_FAULTS
) -> dict[str, Any]:
    """The argument of `from_pretrained` for `wanted`, which is a config, its dict or None.

    Only bitsandbytes is kept: the other methods need calibration data or a GPU. For those, the
    report gets the note `left_out`.
    """
    if not wanted:
        return {}
    settings = wanted if isinstance(wanted, dict) else wanted.to_dict()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return {QUANTISED: bitsandbytes_config.from_dict(settings)}
    note(left_out)
    return {}
