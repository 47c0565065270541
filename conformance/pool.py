"""Worker processes. One that dies, hangs or eats memory costs only the job that it was on.

They are forked from a parent that has imported PyTorch and never opens a device, so a new one is cheap.
"""

import collections
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._export.utils


def _serve(connection, run):
    torch.set_num_threads(1)
    while True:
        connection.send(run(connection.recv(), connection.send))


class _Worker:
    def __init__(self, run, crashed):
        self._crashed = crashed
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, run), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, job):
        self.job, self.step, self.heard = job, "starting", time.monotonic()
        self.connection.send(job)

    @property
    def gigabytes(self):
        try:
            pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        except OSError:
            return 0  # Not Linux, so there is no cap.
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e9

    def poll(self, seconds, gigabytes):
        """The job's result, once there is one."""
        try:
            while self.connection.poll():
                if not isinstance(message := self.connection.recv(), str):
                    return message
                self.step, self.heard = message, time.monotonic()
        except (EOFError, OSError):
            self.process.join(5)
            return self._failed(f"the process ended with status {self.process.exitcode}")
        if time.monotonic() - self.heard > seconds:
            return self._failed(f"no answer in {seconds:g} s")
        return self._failed(f"used more than {gigabytes:g} GB") if self.gigabytes > gigabytes else None

    def _failed(self, reason):
        self.stop()
        return self._crashed(self.job, f"{self.step}: {reason}")

    def stop(self):
        self.process.kill()
        self.process.join()


def _warm_up():
    """Export imports much on first use, which every worker would otherwise do again."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # Each decomposition scans all operators some fifty times, for a third of an entry's cost. None is added here.
    torch._export.utils._materialize_cpp_cia_ops = functools.cache(torch._export.utils._materialize_cpp_cia_ops)
    torch.export.export(torch.nn.ReLU(), (torch.ones(2),)).run_decompositions()
    importlib.import_module("pumice.compiler")
    gc.freeze()


def results_of(jobs, run, crashed, *, workers, seconds, gigabytes, stop_after=float("inf")):
    """Each job's result as it comes. After `stop_after` seconds, what has not finished is dropped.

    `run(job, report)` gives a result, and may `report` each step that it begins. `crashed(job, reason)` gives the
    result of a job whose worker was lost.
    """
    deadline = time.monotonic() + stop_after
    _warm_up()
    waiting, busy, idle = collections.deque(jobs), [], []
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < workers:
                busy.append(idle.pop() if idle else _Worker(run, crashed))
                busy[-1].start(waiting.popleft())
            wait([worker.connection for worker in busy], timeout=0.5)
            for worker in list(busy):
                if result := worker.poll(seconds, gigabytes):
                    busy.remove(worker)
                    # A lost device or a grown heap must not be charged to the next job.
                    if (
                        worker.process.is_alive()
                        and "DeviceError" not in result.detail
                        and worker.gigabytes < gigabytes / 2
                    ):
                        idle.append(worker)
                    else:
                        worker.stop()
                    yield result
    finally:
        for worker in busy + idle:
            worker.stop()
