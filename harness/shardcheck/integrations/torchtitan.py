"""torchtitan, which by default replays each step from a CUDA graph."""

from typing import Any

from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import Function, patch


@in_script("torchtitan.distributed.cudagraph")
def _run_eagerly(cudagraph: Any, rank: ScriptRank) -> None:
    """A replay runs no Python, so even on a GPU the recorder would not see the step."""

    def leave_unwrapped(_wrap: Function, step: Function, *_: Any, **__: Any) -> Function:
        rank.note("torchtitan's steps ran without CUDA graphs.")
        return step

    if hasattr(cudagraph, "wrap_with_cuda_graph"):  # Earlier versions use no graphs by default.
        patch(cudagraph, "wrap_with_cuda_graph", leave_unwrapped)
