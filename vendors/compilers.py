"""A driver's compiler in a process of its own, so that a crash costs only the kernel that caused it."""

import contextlib
import dataclasses
import json
import select
import signal
import subprocess
import tempfile
from typing import Any

from pumice import cache
from pumice.plan.codec import from_json, to_json
from pumice.plan.model import Blob, Kernel
from pumice.plan.target import Target
from pumice.vulkan.statistics import Statistics, interpreted
from vendors.chips import Chip

_SECONDS = 600


class Crash(Exception):
    pass


class Compiler:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._process: subprocess.Popen[str] | None = None
        description, self.subgroup_sizes = self._start()
        target = from_json(Target, description)
        self.target = dataclasses.replace(target, cores=chip.cores or target.cores)

    def build(self, kernel: Kernel, spirv: Blob) -> Statistics:
        """Raises Crash if the driver dies, hangs or refuses the kernel."""
        request = json.dumps([to_json(dataclasses.replace(kernel, source="")), spirv.tobytes().hex()])
        key = cache.key(self.target.name, self.target.driver, request)
        if not (stored := cache.read("statistics", key)):
            stored = json.dumps(self._built(request + "\n")).encode()
            cache.write("statistics", key, stored)
        if not (statistics := interpreted(counts := json.loads(stored))):
            raise Crash(f"its statistics have names that Pumice does not know: {', '.join(counts)}")
        return statistics

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._messages, self._process:
                self._process.kill()
            self._process = None

    def _built(self, request: str) -> Any:
        """A kernel is blamed only in a new process. On its shim, RADV dies after some hundreds, whichever they are."""
        if self._process:
            with contextlib.suppress(Crash):
                return self._exchange(request)
        self._start()
        return self._exchange(request)

    def _start(self) -> Any:
        command, environment = self.chip.python()
        self._messages = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._messages}
        self._process = subprocess.Popen([*command, "-m", "vendors.worker"], env=environment, text=True, **pipes)
        return self._exchange("")

    def _exchange(self, request: str) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):  # It has died, which its silence will show.
            process.stdin.write(request)
            process.stdin.flush()
        if not select.select([process.stdout], [], [], _SECONDS)[0]:
            reason = f"no answer in {_SECONDS} s"
        elif answer := process.stdout.readline():
            return json.loads(answer)
        else:
            status = process.wait()
            self._messages.seek(0)
            last = self._messages.read().strip().rpartition("\n")[2]
            reason = f"{signal.strsignal(-status) if status < 0 else f'exit status {status}'}. {last}".strip()
        self.close()
        raise Crash(reason)
