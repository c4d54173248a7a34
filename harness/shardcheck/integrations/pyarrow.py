"""Arrow, which opens files from C++. `datasets` memory-maps the Arrow files that it writes."""

from typing import Any

from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import Function, patched


@in_script("pyarrow")
def _redirect_files(pyarrow: Any, rank: ScriptRank) -> None:
    @patched(pyarrow, "memory_map")
    def memory_map(original: Function, path: Any, mode: str = "r") -> Any:
        locate = rank.for_reading if mode in ("r", "rb") else rank.for_editing
        return original(locate(path), mode)
