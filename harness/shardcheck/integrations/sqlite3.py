"""SQLite, which opens files from C."""

from typing import Any

from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import converting, patch_everywhere


@in_script("sqlite3")
def _redirect_files(sqlite3: Any, rank: ScriptRank) -> None:
    def locate(name: Any) -> Any:
        is_file = name not in ("", ":memory:") and not str(name).startswith("file:")
        return rank.for_editing(name) if is_file else name

    patch_everywhere(sqlite3, "connect", converting(0, "database", locate))
