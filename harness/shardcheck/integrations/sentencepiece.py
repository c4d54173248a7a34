"""SentencePiece, which opens files from C++."""

from typing import Any

from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import converting, patch


@in_script("sentencepiece")
def _redirect_files(sentencepiece: Any, rank: ScriptRank) -> None:
    processor = sentencepiece.SentencePieceProcessor
    patch(processor, "LoadFromFile", converting(1, "arg", rank.for_reading))
