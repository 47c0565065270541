"""Finding the Vulkan loader, and starting an instance."""

import atexit
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from pumice.errors import DeviceError
from pumice.vulkan import bindings as vk
from pumice.vulkan import validation
from pumice.vulkan.ffi import Struct, chain, names, prototype
from pumice.vulkan.results import check, create, listed

NEWEST_VERSION = (1, 3)
"""Nothing that Pumice uses is newer."""

_PORTABILITY = "VK_KHR_portability_enumeration"  # Without it the loader hides MoltenVK.


def install_advice(platform: str = sys.platform) -> str:
    if platform == "win32":
        return "Install or update the GPU's driver from NVIDIA, AMD or Intel, which includes Vulkan."
    if platform == "darwin":
        return "Install MoltenVK and the loader: `brew install molten-vk vulkan-loader`, or the Vulkan SDK."
    return (
        "Install the loader and a driver: `apt install libvulkan1 mesa-vulkan-drivers` or `dnf install vulkan-loader "
        "mesa-vulkan-drivers` (these include a software driver), and for an NVIDIA GPU its own driver."
    )


def loader_candidates(platform: str = sys.platform) -> list[str]:
    if chosen := os.environ.get("PUMICE_VULKAN_LOADER"):
        return [chosen]
    if platform == "win32":
        return ["vulkan-1.dll", str(Path(sys.prefix, "Library", "bin", "vulkan-1.dll"))]
    if platform == "darwin":
        # dyld does not search Homebrew's folders. MoltenVK can stand in for the loader.
        prefixes = [os.environ.get("VULKAN_SDK"), sys.prefix, "/opt/homebrew", "/usr/local"]
        folders = ["", *(f"{prefix}/lib/" for prefix in prefixes if prefix)]
        return [folder + name for name in ("libvulkan.1.dylib", "libMoltenVK.dylib") for folder in folders]
    return ["libvulkan.so.1", "libvulkan.so", str(Path(sys.prefix, "lib", "libvulkan.so.1"))]


def _open_loader() -> Callable[[int | None, bytes], int | None]:
    candidates = loader_candidates()
    for candidate in candidates:
        try:
            symbol = ("vkGetInstanceProcAddr", ctypes.CDLL(candidate))
            return prototype(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(symbol)
        except (OSError, AttributeError):
            continue
    raise DeviceError(f"There is no Vulkan loader (tried {', '.join(candidates)}). {install_advice()}")


class Instance:
    """A connection to the machine's drivers, which lasts as long as the process."""

    def __init__(self, version: tuple[int, int], validate: bool) -> None:
        self.version = version
        self.validate = validate
        address_of = _open_loader()
        self.handle = self._create(vk.Api(functools.partial(address_of, None)))
        self.api = vk.Api(functools.partial(address_of, self.handle))
        if validate:
            info = validation.messenger_info()
            messenger = create(self.api.vkCreateDebugUtilsMessengerEXT, self.handle, info, "start validation")
            # The layer must not call into an interpreter that has gone.
            atexit.register(self.api.vkDestroyDebugUtilsMessengerEXT, self.handle, messenger, None)

    def _create(self, api: vk.Api) -> int | None:
        offered = listed(api.vkEnumerateInstanceExtensionProperties, vk.ExtensionProperties, None)
        portable = any(extension.extensionName.decode() == _PORTABILITY for extension in offered)
        extensions = [_PORTABILITY] * portable + list(validation.EXTENSIONS) * self.validate
        layers = [validation.LAYER] * self.validate
        application = vk.ApplicationInfo(
            pEngineName=b"Pumice", apiVersion=self.version[0] << 22 | self.version[1] << 12
        )
        info = vk.InstanceCreateInfo(
            flags=vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=ctypes.pointer(application),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=names(layers),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=names(extensions),
        )
        settings: list[Struct] = [validation.layer_settings()] if self.validate else []
        handle = ctypes.c_void_p()
        result = api.vkCreateInstance(chain(info, *settings), None, ctypes.byref(handle))
        if self.validate and result in (vk.ERROR_LAYER_NOT_PRESENT, vk.ERROR_EXTENSION_NOT_PRESENT):
            raise DeviceError(
                f"PUMICE_VALIDATE is set, but {validation.LAYER} is missing or too old. Install conda-forge's "
                "vulkan-validation-layers or the Vulkan SDK, and put its folders in VK_LAYER_PATH and the library path."
            )
        if result == vk.ERROR_INCOMPATIBLE_DRIVER:
            raise DeviceError(f"There is no driver for Vulkan 1.1 or newer. {install_advice()}")
        check(result, "start")
        return handle.value
