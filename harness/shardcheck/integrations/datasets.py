"""Hugging Face datasets. `huggingface_hub.py` lists the folder of its cache."""

from shardcheck.data.libraries import Library, register

register(Library("datasets", preload="job", cache_keepers=("datasets.",)))
