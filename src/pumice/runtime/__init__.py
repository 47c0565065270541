"""Runs a plan. It knows buffers, sizes and dispatches but no operator, and needs NumPy and a Vulkan driver alone."""

from pumice.runtime.nesting import Record
from pumice.runtime.program import BoundMethod, Program, load
from pumice.runtime.report import HostOp, Report
from pumice.runtime.tensors import DeviceTensor, upload

__all__ = ["BoundMethod", "DeviceTensor", "HostOp", "Program", "Record", "Report", "load", "upload"]
