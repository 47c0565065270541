"""ATen operators said in the IR: one small function each, a file for each family.

Every module here and below is imported, so a new family needs no registering.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
