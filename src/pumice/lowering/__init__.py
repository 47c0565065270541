"""ATen operators said in the IR: one small function each, a file for each family.

Every module here is imported, so a new family needs no registering.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
