"""How a program clips its gradients."""

from typing import Any

from torch import nn

from shardcheck.data.facts import Clipped
from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.probes.probe import Probe


class ClippingProbe(Probe):
    """Notes each line that calls `nn.utils.clip_grad_norm_`, which under FSDP1 sees only shards."""

    def set_up(self) -> None:
        patch(nn.utils, "clip_grad_norm_", self._clip)

    def _clip(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self.emit_once(Clipped(current_user_line()))
        return original(*args, **kwargs)
