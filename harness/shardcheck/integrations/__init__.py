"""One module for each library: what shardcheck knows of the library, and how it patches it.

To support a library, add a module here. It decorates its patches with the hooks of `hooks.py`, and
calls `register` if any field of `Library` applies.

Every process imports all the modules here, so a module must import its
library, and torch, only inside its functions.

A patch raises if its target is gone, since a version that has renamed it may still need it. Only
where a version without the name needs no patch is `override` called with `is_new=True`.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
