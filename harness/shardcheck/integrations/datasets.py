"""Hugging Face datasets. Its cache lies beside the Hub's, in `huggingface_hub.py`."""

from shardcheck.data.libraries import Library, register

register(Library("datasets", preload="job", cache_keepers=("datasets.",)))
