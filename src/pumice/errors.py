"""The errors Pumice raises. Each message names the value at fault and what to do about it."""


class PumiceError(Exception):
    """Base of every error that Pumice raises on purpose."""


class LoweringError(PumiceError):
    """The model, or an option given with it, cannot be compiled."""


class DeviceError(PumiceError):
    """There is no suitable Vulkan device, or the device failed."""


class InputError(PumiceError):
    """A call's arguments do not fit the program, which stays usable."""


class TooLargeError(InputError):
    """The arguments are sound, but at their sizes this program would pass a limit of the device."""


class OutOfMemoryError(DeviceError):
    """The device has no room just now. It stays usable."""


class FileFormatError(PumiceError):
    """A file is damaged, foreign or too new, or a program cannot be written as one."""


class PumiceWarning(UserWarning):
    """Something works, but probably not as the user hoped."""


def first_line(error: BaseException) -> str:
    """What another library's error says, to stand inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")
