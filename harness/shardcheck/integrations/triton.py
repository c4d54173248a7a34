"""Triton, which a CPU build of torch does not bring. Its kernels can be defined, but not run."""

from shardcheck.data.libraries import Library, register

register(Library("triton", sees_the_cpu=True, stand_in_version="3.4.0", defines_kernels=True))
