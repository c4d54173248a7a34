"""One module for each library: what shardcheck knows of the library, and how it patches it.

To support a library, add a module here that calls `register`, and decorates its patches with the
hooks of `hooks.py`. Every process imports all the modules here, so a module must import its
library, and torch, only inside its functions.

A script may use any version of a library. Where a version that lacks a name does not need the
patch either, `override` is called with `is_new=True`, so that the script still runs.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
