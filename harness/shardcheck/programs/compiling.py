"""Lets `torch.compile` really compile in a rank, where it otherwise does nothing."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch._dynamo import trace_rules
from torch._subclasses.functional_tensor import FunctionalTensor

from shardcheck.data.facts import Compiled, Note
from shardcheck.errors import BadInput, closest
from shardcheck.launch.rank import Rank
from shardcheck.options import OWN_BACKEND
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.parallel.parameters import unwrapped
from shardcheck.patching import Function, caller, override, patch, patched
from shardcheck.patching.user_code import OUR_FOLDER, runs_users_code
from shardcheck.record.inventory import Inventory
from shardcheck.record.oracle import Oracle
from shardcheck.record.recorder import Recorder

_DEFAULT_BACKEND = "aot_eager"
"""It traces forward and backward as inductor does, and needs no C++ compiler."""


class Compilation(Oracle):
    """Chooses each graph's back end, and compiles the model if the program compiles nothing.

    It compares nothing. It is an oracle because it changes the run when it learns of a model.
    """

    def __init__(self, rank: Rank, backend: str) -> None:
        self._rank, self._backend = rank, backend
        self._program_compiles = False
        self._compiled: set[nn.Module] = set()
        torch.compiler.set_stance("default")
        # A scenario's decorators have run before this rank began, so the back end is chosen late.
        patch(torch._TorchCompileInductorWrapper, "__call__", self._compile_graph)
        patch(torch._TorchCompileWrapper, "__call__", self._compile_graph)
        patch(torch, "compile", self._note_call)
        if not rank.placement.gpus:
            # This class of the tracer has a `cuda` of its own, which the pretend GPU misses.
            patch(FunctionalTensor, "cuda", lambda _, tensor, *args, **kwargs: tensor)

    def _note_call(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        # Libraries decorate functions on import that the program may never call.
        target = getattr(args[0], "__self__", args[0]) if args else None
        if isinstance(target, nn.Module) or runs_users_code(caller(sys._getframe())):
            self._program_compiles = True
        return original(*args, **kwargs)

    def track(self, inventory: Inventory) -> None:
        if self._program_compiles:
            return
        modules = list(inventory.paths)
        units = [unwrapped(each) for each in modules if is_fsdp_module(each)]
        what = "each FSDP unit" if units else "the model"
        roots = [unwrapped(each) for each, path in inventory.paths.items() if not path]
        for module in set(units or roots) - self._compiled:
            self._compiled.add(module)
            module.compile()
        self._program_compiles = False
        # Units of different classes, and of one class at different places, share code objects.
        dynamo_config.recompile_limit = max(dynamo_config.recompile_limit, 4 * len(self._compiled))
        self._rank.emit(Note(f"The program does not call torch.compile, so {what} was compiled."))

    def _compile_graph(
        self, original: Function, wrapper: Any, graph: Any, inputs: Sequence[Any], **kwargs: Any
    ) -> Any:
        own = wrapper.compiler_name
        name = self._backend
        if name == OWN_BACKEND:
            is_inductor = isinstance(wrapper, torch._TorchCompileInductorWrapper)
            name = _DEFAULT_BACKEND if is_inductor else own
        if name == "inductor":
            _set_up_inductor(self._rank.scratch / "inductor")
        # Sent first, so that a back end which raises is known to have been called.
        self._rank.emit(Compiled(name))
        if name == own:
            return original(wrapper, graph, inputs, **kwargs)
        return self._look_up(name)(graph, inputs)

    def _look_up(self, name: str) -> Any:
        """The program may register a back end of its own, so the name is checked only now."""
        if name not in (known := torch.compiler.list_backends(exclude_tags=())):
            guess = closest(name, known)
            fix = f"did you mean {guess}?" if guess else "name aot_eager, inductor, or your own."
            self._rank.end(BadInput(f"{name} is not a back end of torch.compile.", fix))
        return torch._dynamo.lookup_backend(name)


def _set_up_inductor(cache: Path) -> None:
    from torch._inductor import config

    # With these, fused kernels round and draw as eager ones do, and no tolerance need grow.
    config.emulate_precision_casts = True
    config.fallback_random = True
    # The C++ compiler is a child program, and would not see a script's file overlay. Precompiled
    # headers are kept outside the cache.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache.resolve())
    if hasattr(config, "cpp_cache_precompile_headers"):
        config.cpp_cache_precompile_headers = False
    config.compile_threads = 1


def hide_from_dynamo(recorder: Recorder) -> None:
    """Between two graphs, dynamo would compile every Python frame, ours among them."""
    for name, member in vars(Recorder).items():
        if isinstance(member, FunctionType) and not name.startswith("_"):
            override(recorder, name, torch.compiler.disable(getattr(recorder, name)))

    @patched(trace_rules, "check")
    def is_skipped(original: Function, target: object, /, *args: Any, **kwargs: Any) -> Any:
        # A call of a patch from inside a graph is still traced, and so does not break the graph.
        is_inlined = args[0] if args else kwargs.get("is_inlined_call")
        is_ours = isinstance(target, CodeType) and target.co_filename.startswith(OUR_FOLDER)
        return (is_ours and not is_inlined) or original(target, *args, **kwargs)


def keep_modes_across_compiled_calls() -> None:
    """An oracle's dispatch mode may start or end inside a compiled call, even an eager one.

    On its way out the call restores the dispatch keys that it found, which then miss that change.
    """

    @patched(torch._C, "_ForceDispatchKeyGuard")
    @contextlib.contextmanager
    def restore_keys(original: Function, /, *args: Any) -> Iterator[None]:
        had_modes = torch._C._len_torch_dispatch_stack() > 0
        try:
            with original(*args):
                yield
        finally:
            if (has_modes := torch._C._len_torch_dispatch_stack() > 0) != had_modes:
                for key in (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot):
                    torch._C._dispatch_tls_set_dispatch_key_included(key, has_modes)
