"""Protects the user's files from the script that this process is about to run."""

import os
import sys
from pathlib import Path

from shardcheck.programs.script.files import landlock
from shardcheck.programs.script.files.caches import Caches
from shardcheck.programs.script.files.native import keep_temporary_files_in, redirect_dynamic_loader
from shardcheck.programs.script.files.overlay import Overlay
from shardcheck.programs.script.files.redirect import redirect_files

_DEVICES = ("/dev", "/proc")


def protect_files(layer: Path, own: Path) -> Overlay:
    """Keeps all changes in `layer`, inside shardcheck's `own` folder. This cannot be undone."""
    caches = Caches()
    temporary = layer / "t"  # Not resolved: sockets need the scratch folder's short path.
    own, layer = own.resolve(), layer.resolve()
    overlay = Overlay(layer, own, caches.shares)
    temporary.mkdir(exist_ok=True)
    keep_temporary_files_in(temporary)
    # ninja builds an extension in this folder, and as a child program it cannot see the overlay.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(own / "extensions")
    # The importer writes bytecode past `open`, and so past the overlay.
    sys.dont_write_bytecode = True
    if landlock.is_available():
        landlock.allow_writes_only_under([str(own), *caches.folders, *_DEVICES])
    redirect_files(overlay)
    redirect_dynamic_loader(overlay)
    return overlay
