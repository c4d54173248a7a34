"""One module for each library: what is known of it, and how it is patched.

To support a library, add a module here that calls `register`, and decorates its patches with the
hooks of `hooks.py`. Every process imports all of these modules, so they import the library, and
torch, only inside their functions.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
