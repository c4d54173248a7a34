"""TRL, which needs no patch. The libraries under TRL are preloaded, and TRL itself is not."""

from shardcheck.data.libraries import Library, register

register(
    Library(
        "trl",
        sees_the_cpu=True,
        also_imports=("datasets", "transformers.Trainer"),
        takes_config=True,
    )
)
