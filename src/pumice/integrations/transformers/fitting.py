"""Whether a model's weights fit a device, told from their shapes alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pumice.errors import OutOfMemoryError
from pumice.options import Options
from pumice.vulkan import Device
from pumice.vulkan.memory import device_bytes

_USABLE = 0.95  # The rest is for the cache, activations and the driver.
# For each weight, with the scales, and with the layers that "int4" leaves in eight bits.
_QUANTIZED_BYTES = {"int8": 1.0, "int4": 0.66}


def weight_bytes(skeleton: Any, packed: Mapping[str, int], options: Options) -> int:
    """An estimate. `packed` has the bytes of the parameters that are quantized already."""
    each = _QUANTIZED_BYTES.get(options.quantize or "", 2 if options.half else 4)
    tied = getattr(skeleton, "all_tied_weights_keys", {})
    own = ((name, x) for name, x in skeleton.named_parameters() if name not in tied)
    return int(sum(packed.get(name) or x.numel() * (each if x.dim() > 1 else 4) for name, x in own))


def require_room(name: str, skeleton: Any, packed: Mapping[str, int], options: Options, device: Device) -> None:
    memory, needed = device_bytes(device), weight_bytes(skeleton, packed, options)
    if needed <= _USABLE * memory:
        return
    choices = {
        'precision="fp16"': replace(options, precision="fp16"),
        'quantize="int8"': replace(options, quantize="int8"),
        'quantize="int4"': replace(options, quantize="int4"),
    }
    sizes = {choice: weight_bytes(skeleton, packed, chosen) for choice, chosen in choices.items()}
    if fitting := [f"{choice} ({_amount(size)})" for choice, size in sizes.items() if size <= _USABLE * memory]:
        advice = f"It would fit with {' or '.join(fitting)}."
    elif packed:
        advice = (
            "Its weights are packed already, so quantize does not help. Use a file with fewer bits, or a smaller model."
        )
    else:
        advice = f'Even with quantize="int4" they need {_amount(min(sizes.values()))}. Use a smaller model.'
    raise OutOfMemoryError(
        f"{name} does not fit {device.name}: its weights need {_amount(needed)}, and the device has "
        f"{_amount(memory)} for those and the cache. {advice}"
    )


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
