"""What a stop policy can know of the script that it is to stop."""

from dataclasses import dataclass

from shardcheck.programs.script.files.overlay import Overlay
from shardcheck.programs.script.save_watcher import SaveWatcher
from shardcheck.record.recorder import Recorder


@dataclass(frozen=True)
class RunningScript:
    recorder: Recorder
    steps: int
    """How many are compared."""
    overlay: Overlay
    saves: SaveWatcher
