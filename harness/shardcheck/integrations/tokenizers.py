"""Hugging Face tokenizers, which opens files from Rust."""

import tempfile
from pathlib import Path
from typing import Any

from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import Function, converting, patch


@in_script("tokenizers")
def _redirect_files(tokenizers: Any, rank: ScriptRank) -> None:
    tokenizer, models, read = tokenizers.Tokenizer, tokenizers.models, rank.for_reading
    patch(tokenizer, "save", converting(1, "path", rank.for_saving))
    patch(tokenizer, "from_file", converting(0, "path", read))
    if not hasattr(tokenizer, "train"):
        return  # From version 1.0 on, a tokenizer is only loaded and saved, as one file.
    patch(tokenizer, "train", converting(1, "files", lambda files: list(map(read, files))))
    patch(models.Model, "save", _save_vocabulary)
    for method in ("from_file", "read_file"):
        for model in (models.BPE, models.WordPiece, models.WordLevel):
            patch(model, method, converting(0, "vocab", read))
        patch(models.BPE, method, converting(1, "merges", read))


def _save_vocabulary(save: Function, model: Any, folder: str, *args: Any, **kwargs: Any) -> Any:
    """The model chooses the file names, so it saves to a temporary folder and Python moves them."""
    with tempfile.TemporaryDirectory() as elsewhere:
        files = [Path(file) for file in save(model, elsewhere, *args, **kwargs)]
        return [str(file.replace(Path(folder, file.name))) for file in files]
