"""Runs whole models from their .pte files, beside eager PyTorch and beside the same model compiled directly.

    python -m tests.frontend.pte.compare_models FOLDER [MODEL ...]

A file that FOLDER lacks is lowered with the real VulkanPartitioner, which needs executorch. The run fails unless each
model is one GPU segment, matches eager, and takes at most 1.2 times the dispatches of compiling it directly.
"""

import sys
from pathlib import Path

import torch

import pumice
from benchmarks import zoo
from pumice.frontend import pte


def lower(model, inputs):
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(model, inputs)
    return to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()]).to_executorch().buffer


def compare(name, path):
    model, inputs = zoo.build(name, pretrained=True)
    if not path.exists():
        path.write_bytes(lower(model, inputs))
    [method] = pte.describe(path).methods
    direct = pumice.compile(model, inputs, fallback="error").report().dispatches
    program = pumice.compile(path, fallback="error")
    report, expected = program.report(), model(*inputs)
    error = float((program(*inputs) - expected).abs().max() / expected.abs().max())
    cells = (name, method.blobs, method.host_calls, report.segments, report.dispatches, direct, f"{error:.1e}")
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return report.segments == 1 and report.dispatches <= 1.2 * direct and error < 1e-4


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    print("| model | blobs | host calls | segments | dispatches | compiled directly | error |")
    passed = [compare(name, folder / f"{name}.pte") for name in sys.argv[2:] or ("minilm", "mobilenet_v2", "resnet50")]
    sys.exit(not all(passed))
