"""TRL, which needs no patch. It is not preloaded, but what it is built on is."""

from shardcheck.data.libraries import Library, register

register(Library("trl", also_imports=("datasets", "transformers.Trainer"), takes_config=True))
