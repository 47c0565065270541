"""Runs beside one driver, without PyTorch. It describes the device in a line, then answers each kernel with a line."""

import json
import os

import numpy as np

from pumice.plan.codec import from_json, to_json
from pumice.plan.model import Kernel
from pumice.vulkan import open_device
from pumice.vulkan.pipelines import Pipeline


def main() -> None:
    # Drivers print, and close a descriptor that a shim left at zero, so these are copies.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    device = open_device()
    print(json.dumps([to_json(device.target), device.subgroup_sizes]), file=answers)
    for line in requests:
        kernel, spirv = json.loads(line)
        module = np.frombuffer(bytes.fromhex(spirv), np.uint8)
        pipeline = Pipeline(device, from_json(Kernel, kernel), module, 0, counted=True)
        print(json.dumps(pipeline.counts), file=answers)
        pipeline.close()
    os._exit(0)  # There is no device to wait for.


if __name__ == "__main__":
    main()
