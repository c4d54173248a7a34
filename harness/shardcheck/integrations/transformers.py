"""transformers. `hf/pretrained.py` has the patches of `from_pretrained` that `--shrink` needs."""

import json
from pathlib import Path
from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations import hooks
from shardcheck.patching import Function, converting, override, patch, patch_everywhere, returning

register(
    Library(
        "transformers",
        tested=("4.46", "5.27"),
        is_framework=True,
        sees_the_cpu=True,
        preload="server",
        also_imports=("shardcheck.hf.pretrained",),
        read_at_import=("TRANSFORMERS_",),
        takes_config=True,
        cache_keepers=("transformers.dynamic_module_utils",),
    )
)


@hooks.on_fake_cuda("transformers.training_args")
def _allow_gpu_precisions(training_args: Any, _place: hooks.FakeCuda) -> None:
    """Trainer refuses `bf16=True` and `tf32=True` unless it finds a GPU that has them."""
    for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
        override(training_args, name, returning(True))


@hooks.on_fake_cuda("transformers.modeling_utils")
@hooks.on_shared_gpus("transformers.modeling_utils")
def _load_onto_a_real_device(modeling: Any, place: hooks.FakeCuda) -> None:
    def device_map(devices: Any) -> Any:
        is_automatic = devices in ("auto", "balanced", "balanced_low_0", "sequential")
        return place.mapping("cuda" if is_automatic else devices)

    patch(modeling.PreTrainedModel, "from_pretrained", converting(-1, "device_map", device_map))


@hooks.when_configuring("transformers.training_args")
def _amend_arguments(training_args: Any, configuring: hooks.Configuring) -> None:
    def post_init(original: Function, arguments: Any) -> None:
        if arguments.fsdp and (values := configuring.values_for("trainer")):
            config = arguments.fsdp_config or {}
            if isinstance(config, str):
                config = json.loads(config if config[0] == "{" else Path(config).read_bytes())
            arguments.fsdp_config = {key.removeprefix("fsdp_"): config[key] for key in config}
            arguments.fsdp_config.update(values)
        vars(arguments).update(configuring.values_for("trainer", is_of_fsdp=False))
        original(arguments)

    patch(training_args.TrainingArguments, "__post_init__", post_init)


@hooks.in_script("transformers.utils.hub")
def _push_nothing(hub: Any, _rank: hooks.ScriptRank) -> None:
    override(hub.PushToHubMixin, "push_to_hub", returning(None))


@hooks.in_script("transformers.integrations.integration_utils")
def _find_no_trackers(integrations: Any, _rank: hooks.ScriptRank) -> None:
    patch_everywhere(integrations, "get_reporting_integration_callbacks", lambda *_, **__: [])


@hooks.in_script("transformers.trainer_callback")
def _take_requests(callbacks: Any, rank: hooks.ScriptRank) -> None:
    def on_step_end(original: Function, handler: Any, args: Any, *rest: Any, **named: Any) -> Any:
        control = original(handler, args, *rest, **named)
        request = rank.after_step()
        # What Trainer does in each epoch, it also does when it is stopped.
        if request == "stop":
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"
        elif request == "save":
            control.should_evaluate |= args.metric_for_best_model is not None
            control.should_save |= args.save_strategy != "no"
        return control

    patch(callbacks.CallbackHandler, "on_step_end", on_step_end)
