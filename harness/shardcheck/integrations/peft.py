"""peft, which needs no patch."""

from shardcheck.data.libraries import Library, register

register(
    Library(
        "peft",
        is_framework=True,
        sees_the_cpu=True,
        preload="server",
        also_imports=("shardcheck.hf.pretrained",),
        takes_config=True,
    )
)
