"""The Khronos validation layer, which PUMICE_VALIDATE=1 turns on."""

import collections
import ctypes
import os
import sys

from pumice.vulkan import bindings as vk
from pumice.vulkan.ffi import array, chain, prototype

LAYER = "VK_LAYER_KHRONOS_validation"
EXTENSIONS = ("VK_EXT_debug_utils",)  # The layer reads its settings without their extension, which old loaders refuse.

_SETTINGS = {
    b"validate_sync": ctypes.c_uint32(True),
    # Without this, the synchronization checks ignore what shaders read and write.
    b"syncval_shader_accesses_heuristic": ctypes.c_uint32(True),
    # The layer would fall silent after ten messages of a kind, and later faults would pass.
    b"enable_message_limit": ctypes.c_uint32(False),
}
_messages: collections.deque[str] = collections.deque(maxlen=1000)


def validation_requested() -> bool:
    return os.environ.get("PUMICE_VALIDATE", "0") not in ("", "0")


def drain_validation_messages() -> list[str]:
    """The layer's messages, and hazards found in plans, since the last call. They are also printed as they come."""
    return [_messages.popleft() for _ in range(len(_messages))]


def report(message: str) -> None:
    _messages.append(message)
    print(message, file=sys.stderr)


def layer_settings() -> vk.LayerSettingsCreateInfoEXT:
    settings = [
        vk.LayerSettingEXT(LAYER.encode(), name, vk.LAYER_SETTING_TYPE_BOOL32_EXT, 1, ctypes.addressof(value))
        for name, value in _SETTINGS.items()
    ]
    return vk.LayerSettingsCreateInfoEXT(settingCount=len(settings), pSettings=array(vk.LayerSettingEXT, settings))


def _on_message(severity: int, kinds: int, address: int, user_data: int) -> int:
    message = vk.DebugUtilsMessengerCallbackDataEXT.from_address(address)
    text = b"%s: %s" % (message.pMessageIdName or b"validation", message.pMessage)
    report(text.decode(errors="replace"))
    return 0


_CALLBACK = prototype(ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p)(_on_message)


def messenger_info() -> object:
    severities = vk.DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT | vk.DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT
    info = vk.DebugUtilsMessengerCreateInfoEXT(
        messageSeverity=severities,
        messageType=vk.DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        pfnUserCallback=ctypes.cast(_CALLBACK, ctypes.c_void_p),
    )
    return chain(info)
