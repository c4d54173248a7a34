"""Protects the user's files from the script that this process is about to run."""

import os
import sys
from pathlib import Path

from huggingface_hub import constants

from shardcheck.compat.native_files import keep_temporary_files_in, redirect_native_files
from shardcheck.script.files import landlock
from shardcheck.script.files.caches import Caches
from shardcheck.script.files.overlay import Overlay
from shardcheck.script.files.redirect import redirect_files

_DEVICES = ("/dev", "/proc")


def protect_files(layer: Path, own: Path) -> Overlay:
    """Keeps all changes in `layer`, which lies in shardcheck's `own` folder. It is for good."""
    caches = Caches()
    temporary = layer / "t"  # Not resolved: sockets need the scratch folder's short path.
    own, layer = own.resolve(), layer.resolve()
    overlay = Overlay(layer, own, caches.shares)
    temporary.mkdir(exist_ok=True)
    keep_temporary_files_in(temporary)
    # ninja builds an extension in this folder, and as a child program it cannot see the overlay.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(own / "extensions")
    # The importer and the Xet downloader write files without asking Python.
    sys.dont_write_bytecode = True
    constants.HF_HUB_DISABLE_XET = True
    if landlock.is_available():
        landlock.allow_writes_only_under([str(own), *caches.folders, *_DEVICES])
    redirect_files(overlay)
    redirect_native_files(overlay)
    return overlay
