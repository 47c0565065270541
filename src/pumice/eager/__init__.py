"""What a `DeviceTensor`'s operators do. Each runs a small program, compiled on first use for every size and number."""

from pumice.eager.arithmetic import converted, elementwise, matmul
from pumice.eager.reductions import extreme, reduced, softmax
from pumice.eager.views import indexed, viewed

__all__ = ["converted", "elementwise", "extreme", "indexed", "matmul", "reduced", "softmax", "viewed"]
