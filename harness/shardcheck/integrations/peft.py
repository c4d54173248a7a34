"""peft, which needs no patch."""

from shardcheck.data.libraries import Library, register

register(
    Library(
        "peft",
        is_framework=True,
        sees_the_cpu=True,
        preload="server",
        also_imports=("transformers.AutoConfig", "transformers.PreTrainedModel"),
        takes_config=True,
    )
)
