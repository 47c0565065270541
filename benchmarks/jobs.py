"""The work of one process: one model under Pumice or under PyTorch. Each public method returns its rows so far."""

import copy
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import time
import traceback

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import layers, torch_cuda
from benchmarks.measure import activation_memory, clock_under_load, cosine, is_right, latency
from benchmarks.suite import LARGE, LayerRow, Row, Variant

_USUAL_THREADS = torch.get_num_threads()
_LEAST_LAYER_COSINE = 0.99  # CUDA adds some things up in halves.
_STARTUP = """
import sys, time
start = time.perf_counter()
import numpy as np, pumice
pumice.load(sys.argv[1])(*np.load(sys.argv[2]).values())
print(time.perf_counter() - start)
"""


def describe(error):
    traceback.print_exception(error, limit=-6)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class _Job:
    def __init__(self, model):
        from benchmarks import heavy_models, zoo  # They import transformers, which takes seconds.

        name, _, batch = model.partition(":")
        self.model, self.ranked = model, name in zoo.RANKED
        self.module, self.inputs = heavy_models.build(name) if name in LARGE else zoo.build(name, int(batch or 1))
        if name in LARGE and torch.cuda.is_available():
            self.want = torch_cuda.in_fp32(self.module, self.inputs)
        else:
            self.want = tree_leaves(self.module(*self.inputs))
        self.rows, self.calls = {}, {}

    def _update(self, name, **fields):
        self.rows[name] = dataclasses.replace(self.rows[name], **fields)

    def _each(self, measure):
        """Adds what `measure` finds to each contender's row, and checks its outputs after it."""
        for name, call in list(self.calls.items()):
            try:
                self._update(name, **measure(call))
                got, row = tree_leaves(call(*self.inputs)), self.rows[name]
                right = row.right is not False and is_right(got, self.want, row.precision, self.ranked)
                self._update(name, cosine=round(cosine(got, self.want), 8), right=right)
            except Exception as error:
                self._update(name, error=describe(error))
                del self.calls[name]
        return self.prepared()

    def prepared(self):
        return list(self.rows.values())


class PeerJob(_Job):
    def __init__(self, model, modes, precisions):
        super().__init__(model)
        torch.set_num_threads(_USUAL_THREADS)  # Dynamo compiles again if this changes, which would spoil a timing.
        for name, precision, call in torch_cuda.contenders(self.module, self.inputs, self.want, modes, precisions):
            self.rows[name] = Row(model, "torch", name, precision)
            if isinstance(call, Exception):
                self._update(name, error=f"{type(call).__name__}: {' '.join(str(call).split())[:200]}")
            else:
                self.calls[name] = call
        torch._dynamo.config.error_on_recompile = True
        torch.cuda.empty_cache()  # Dozens of processes share the GPU.

    def time(self):
        pinned = [x.pin_memory() for x in self.inputs]
        return self._each(
            lambda call: {
                "ms": latency(call, self.inputs, seconds=0.3),
                "pinned_ms": latency(call, pinned, seconds=0.2),
            }
        )


class PumiceJob(_Job):
    def __init__(self, model, variant: Variant):
        if variant.without:
            os.environ["PUMICE_DISABLE"] = ",".join(variant.without)
        super().__init__(model)
        self.variant = variant
        start = time.perf_counter()
        self.exported = torch.export.export(self.module, self.inputs)
        self._compile(dataclasses.replace(variant, tuned=False), start)

    def _compile(self, variant, start):
        import pumice

        name = str(variant)
        self.rows[name] = Row(self.model, "pumice", name, variant.precision)
        try:
            program = pumice.compile(self.exported, **variant.options())
            setup_s = round(time.perf_counter() - start, 1)
            program(*self.inputs)
            report = program.report()
            self._update(name, dispatches=report.dispatches, host_ops=len(report.host_ops), setup_s=setup_s)
            self._update(name, memory=None if variant.texture else activation_memory(program))
            self.calls[name] = program
        except Exception as error:
            self._update(name, error=describe(error))

    def tune(self):
        if self.calls:
            self._compile(self.variant, time.perf_counter())
        return self.prepared()

    def time(self, prefix=""):
        return self._each(
            lambda call: {
                f"{prefix}clock_mhz": clock_under_load(call, self.inputs),
                f"{prefix}ms": latency(call, self.inputs, runs=200, seconds=1.0),
            }
        )

    def time_startup(self):
        def measure(program):
            with tempfile.TemporaryDirectory() as folder:
                program.save(saved := f"{folder}/model.pumice")
                np.savez(inputs := f"{folder}/inputs.npz", *self.inputs)
                command = [sys.executable, "-c", _STARTUP, saved, inputs]
                runs = [subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)]
            return {"startup_s": round(float(runs[-1].stdout), 3)}  # The first run fills the pipeline cache.

        return self._each(measure)

    def profile(self, path):
        from pumice.cli.profile import profile_text

        with open(path, "a") as file:
            for name, program in self.calls.items():
                print(f"\n## {self.model} {name}\n\n{profile_text(program, self.inputs)}", file=file)
        return self.prepared()


class LayersJob:
    """Some of a seed's drawn layers, each under Pumice and as a CUDA graph. They are kept until they are timed."""

    def __init__(self, seed, kinds):
        torch.backends.cudnn.benchmark = True
        self.seed, self.kinds, self.rows, self.calls = seed, kinds, {}, {}

    def add(self, number):
        kind, layer = layers.draw(self.seed, number, self.kinds)
        self.rows[number] = LayerRow(number, kind, layer.text)
        try:
            self.calls[number] = self._prepare(layer, layer.example())
        except Exception as error:
            self.rows[number] = dataclasses.replace(self.rows[number], error=describe(error))
        return list(self.rows.values())

    @staticmethod
    def _prepare(layer, inputs):
        import pumice

        program, replay = pumice.compile(layer, inputs, precision="fp16", fallback="error"), None
        if torch.cuda.is_available():
            static, theirs = [x.cuda() for x in inputs], copy.deepcopy(layer).cuda()
            replay = functools.partial(torch_cuda.graphed(theirs, static), static, theirs)
            want = replay()
        else:
            want = layer(*inputs)
        got = program(*inputs).to(want.device)
        if not cosine([got.nan_to_num()], [want.nan_to_num()]) > _LEAST_LAYER_COSINE:
            raise ValueError("its results are not PyTorch's")
        torch.cuda.empty_cache()
        return program, inputs, replay

    def time(self):
        from pumice.runtime.profiling import profile

        for number, (program, inputs, replay) in self.calls.items():
            found = profile(program, inputs, repeats=3, warm_up_seconds=0)
            longest = sorted(found.dispatches, key=lambda x: -x.seconds)[:3]
            spilling = [kernel for kernel, built in found.compiled.items() if built.spills]
            self.rows[number] = dataclasses.replace(
                self.rows[number],
                us=1e6 * found.gpu_seconds,
                cuda_us=replay and torch_cuda.microseconds(replay),
                kernels=", ".join(
                    f"{x.kernel.name} {1e6 * x.seconds:.0f}{' (spills)' * (x.kernel in spilling)}" for x in longest
                ),
            )
        return list(self.rows.values())

    def clear(self):
        for program, _, _ in self.calls.values():
            program.close()
        self.calls.clear()
        torch.cuda.empty_cache()
        return list(self.rows.values())


class ContextJob:
    """Holds a CUDA context, without which an NVIDIA GPU under light load may lower its clock."""

    def __init__(self):
        self.tensor = torch.zeros(1, device="cuda")

    def prepared(self):
        return []


JOBS = {"pumice": PumiceJob, "torch": PeerJob, "layers": LayersJob, "context": ContextJob}


def serve(connection, kind, *arguments):
    """Makes a job, then calls the methods that the parent names, until it hangs up."""
    torch.set_grad_enabled(False)
    job = None
    try:
        while True:
            method, *options = connection.recv()
            # Jobs prepare side by side, but each is timed alone, as in a user's process.
            torch.set_num_threads(_USUAL_THREADS if method == "time" else 1)
            try:
                job = job or JOBS[kind](*arguments)
                connection.send(getattr(job, method)(*options))
            except Exception as error:
                connection.send(describe(error))
    except EOFError:
        pass
