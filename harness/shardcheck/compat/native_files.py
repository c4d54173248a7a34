"""Shows an overlay to the libraries that open files from C, C++ or Rust."""

import copy
import ctypes
import os
import tempfile
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any

import torch

from shardcheck.compat.patching import (
    Function,
    around,
    converting,
    patch,
    replace_everywhere,
    when_imported,
)
from shardcheck.script.files.overlay import Overlay


def redirect_native_files(overlay: Overlay) -> None:
    libraries = _Libraries(overlay)
    libraries.torch()
    libraries.dynamic_loader()
    when_imported("safetensors", libraries.safetensors)
    when_imported("tokenizers", libraries.tokenizers)
    when_imported("sentencepiece", libraries.sentencepiece)
    when_imported("pyarrow", libraries.pyarrow)
    when_imported("sqlite3", libraries.sqlite)


def keep_temporary_files_in(folder: Path) -> None:
    """New temporary files must be real, since sockets and child programs use them.

    `gettempdir()` stays as it was, for a script may keep its data under it.
    """
    tempfile.gettempdir()
    os.environ["TMPDIR"] = str(folder)

    def sanitize(function: Function, prefix: Any, suffix: Any, parent: Any) -> Any:
        prefix, suffix, chosen, kind = function(prefix, suffix, parent)
        own = os.fsencode(folder) if kind is bytes else str(folder)
        return prefix, suffix, own if parent is None else chosen, kind

    patch(tempfile, "_sanitize_params", sanitize)


class _Libraries:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._read = _on_paths(lambda path: overlay.view.find(path).source)
        self._edit = _on_paths(overlay.for_editing)
        self._save = _on_paths(overlay.for_saving)

    def torch(self) -> None:
        patch(torch._C.PyTorchFileWriter, "__init__", converting(1, "file_name", self._save))
        patch(torch._C.PyTorchFileReader, "__init__", converting(1, "file_name", self._read))
        for method in ("save", "_save_for_mobile"):
            patch(torch._C.ScriptModule, method, converting(1, "filename", self._save))
        patch(torch._C, "import_ir_module", converting(1, "filename", self._read))
        patch(torch, "from_file", self._map_file)
        storage: Any = torch.UntypedStorage
        storage.from_file = staticmethod(around(storage.from_file, self._map_file))

    def dynamic_loader(self) -> None:
        """Triton writes a compiled module into its cache, and then loads it by that path."""

        def create_module(create: Function, loader: Any, spec: ModuleSpec) -> Any:
            located = copy.copy(spec)
            located.origin = locate(spec.origin)
            return create(loader, located)

        def locate(name: Any) -> Any:
            # A name without a slash is for the loader to search, and a real file keeps its name.
            if name is None or "/" not in str(name) or not Path(name).exists():
                return name
            place = self._overlay.view.find(name)
            return place.source if place.copy_mode else name

        patch(ExtensionFileLoader, "create_module", create_module)
        patch(ctypes.CDLL, "__init__", converting(1, "name", locate))

    def _map_file(
        self, function: Function, filename: Any, shared: Any = False, *args: Any, **kwargs: Any
    ) -> Any:
        locate = self._edit if shared else self._read
        return function(locate(filename), shared, *args, **kwargs)

    def safetensors(self, module: Any) -> None:
        wrappers = {
            module.serialize_file: converting(1, "filename", self._save),
            module.safe_open: converting(0, "filename", self._read),
        }
        replace_everywhere({real: around(real, wrapper) for real, wrapper in wrappers.items()})

    def tokenizers(self, module: Any) -> None:
        patch(module.Tokenizer, "save", converting(1, "path", self._save))
        patch(module.Tokenizer, "from_file", converting(0, "path", self._read))
        read_all = converting(1, "files", lambda files: list(map(self._read, files)))
        patch(module.Tokenizer, "train", read_all)
        patch(module.models.Model, "save", self._save_vocabulary)
        for method in ("from_file", "read_file"):
            for model in (module.models.BPE, module.models.WordPiece, module.models.WordLevel):
                patch(model, method, converting(0, "vocab", self._read))
            patch(module.models.BPE, method, converting(1, "merges", self._read))

    def _save_vocabulary(
        self, save: Function, model: Any, folder: str, *args: Any, **kwargs: Any
    ) -> list[str]:
        with tempfile.TemporaryDirectory() as made:
            files = [Path(file) for file in save(model, made, *args, **kwargs)]
            return [str(file.replace(Path(folder, file.name))) for file in files]

    def sentencepiece(self, module: Any) -> None:
        patch(module.SentencePieceProcessor, "LoadFromFile", converting(1, "arg", self._read))

    def pyarrow(self, module: Any) -> None:
        def memory_map(function: Function, path: Any, mode: str = "r") -> Any:
            return function((self._read if mode in ("r", "rb") else self._edit)(path), mode)

        patch(module, "memory_map", memory_map)

    def sqlite(self, module: Any) -> None:
        def locate(name: Any) -> Any:
            is_file = name not in ("", ":memory:") and not str(name).startswith("file:")
            return self._edit(name) if is_file else name

        replace_everywhere(
            {module.connect: around(module.connect, converting(0, "database", locate))}
        )


def _on_paths(locate: Callable[[Any], str]) -> Function:
    return lambda value: locate(value) if isinstance(value, str | os.PathLike) else value
