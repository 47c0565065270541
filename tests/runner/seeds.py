"""Writes the fuzzer's first inputs: `python -m tests.runner.seeds FOLDER`. runner/fuzz/target.c gives their form."""

import re
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import nn
from torch.export import Dim

import pumice
from pumice.plan.codec import to_json
from pumice.plan.container import read_bundle, write_bundle
from pumice.plan.model import Block, Bundle, Loop
from tests.runner.test_library import Cell, counter
from tests.runtime import plans
from tests.support import as_module
from tests.test_control_flow import doubling, uneven


def by_hand():
    general = plans.twice_plus()
    methods = (
        replace(general, symbols=(replace(general.symbols[0], low=5),), variants=(general,)),
        plans.looped(Loop("n", 256), Loop(256, 64)),
        plans.look_up(),
        plans.accumulate_then_look_up(segments=1),
        plans.accumulate_then_look_up(segments=2),
        plans.overflowing(),
        plans.on_host("aten.neg.default"),
    )
    yield from map(plans.bundle, methods)
    yield plans.with_plan(plans.bundle(plans.accumulate(flops=10**12)), state=(Block(0, (), grows=True),))
    yield plans.with_plan(named := counter(), methods=named.plans[0].methods[-1:])


def compiled(scratch):
    rows, x = {0: Dim("rows", max=20)}, torch.ones(2, 2)
    for model, example, options in (
        (Cell(), (x, x + 1, torch.ones(1)), {"dynamic_shapes": (rows, rows, None)}),
        (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), (torch.ones(4, 8),), {"storage": "texture"}),
        (as_module(uneven), (torch.ones(4, 2),), {"dynamic_shapes": [({0: Dim("n", min=2)},)]}),
        (as_module(doubling), (x,), {}),
    ):
        pumice.compile(model.eval(), example, targets=["android"], **options).save(scratch)
        yield read_bundle(scratch)
    scratch.unlink()


def bare(bundle):
    """Its plan, with the target's blobs, and without what the runner does not read."""

    def stand_in(match):
        size = 20 if match[1] == "spirv" else max(n for n in (0, 4, 32) if n <= bundle.blobs[match[2]].size)
        return f'"{match[1]}":"{size}"'

    text = re.sub(r'"(\w+)":"([0-9a-f]{32})"', stand_in, to_json(bundle.plans[0]))
    return re.sub(r'"origins":\[[^]]*\],|"(literal|defaults)":null,|"class_name":"",', "", text).encode()


def state_for(text, plan):
    name, tensor = ("head", np.ones((1, 2), np.float32)) if plan.variables else ("state.0", np.ones(32, np.uint8))
    sums = {"plan": f"{zlib.crc32(text):08x}", "checksum": f"{zlib.crc32(tensor):08x}"}
    return safetensors.numpy.save({name: tensor}, {"format": "pt" if plan.variables else "pumice-state", **sums})


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, bundle in enumerate((*by_hand(), *compiled(folder / "scratch"))):
        text, plan = bare(bundle), bundle.plans[0]
        (folder / f"plan{number}").write_bytes(text + (b"\0" + state_for(text, plan) if plan.state else b""))
    small = plans.bundle(plans.accumulate())
    write_bundle(Bundle(small.plans * 2, {name: blob[:32] for name, blob in small.blobs.items()}), folder / "whole")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
