"""diffusers. `hf/diffusion.py` has the patches of `from_pretrained` that `--shrink` needs."""

from shardcheck.data.libraries import Library, register

register(
    Library(
        "diffusers",
        is_framework=True,
        sees_the_cpu=True,
        takes_config=True,
        cache_keepers=("diffusers.utils.dynamic_modules_utils",),
    )
)
