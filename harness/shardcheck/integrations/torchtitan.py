"""torchtitan, which has a loop of its own and replays each step from a CUDA graph."""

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


@in_script("torchtitan.trainer")
def _take_requests(module: Any, rank: ScriptRank) -> None:
    def train_step(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(trainer, *args, **kwargs)
        request = rank.after_step()
        if request == "stop":
            trainer.config.training.steps = trainer.config.validator.freq = trainer.step
        elif request == "save":
            trainer.checkpointer.interval = trainer.step
        return result

    patch(module.Trainer, "train_step", train_step)
