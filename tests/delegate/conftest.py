"""These need ExecuTorch, which scripts/check-executorch installs."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("executorch") else ["test_*.py"]
