"""Libraries of GPU kernels that need no patch."""

from shardcheck.data.libraries import Library, register

# These work on a CPU, unless they are told that there is a GPU.
for _name in ("deepspeed", "fla", "kernels", "torchao"):
    register(Library(_name, sees_the_cpu=True))
# These cannot be installed without CUDA. A script may import them, and then not use them.
for _name, _version in (("transformer_engine", "2.0.0"), ("xformers", "0.0.32")):
    register(Library(_name, sees_the_cpu=True, stand_in_version=_version))
