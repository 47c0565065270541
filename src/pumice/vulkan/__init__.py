"""Vulkan, as much of it as compute needs: devices, memory, pipelines and command buffers."""

from pumice.vulkan.adapter import Adapter
from pumice.vulkan.device import Device
from pumice.vulkan.features import SWITCHES
from pumice.vulkan.selection import list_devices, open_device
from pumice.vulkan.validation import drain_validation_messages

__all__ = ["SWITCHES", "Adapter", "Device", "drain_validation_messages", "list_devices", "open_device"]
