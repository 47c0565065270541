"""Jobs in processes of their own, as the parent sees them."""

import dataclasses
import multiprocessing

STEP_SECONDS = 90  # The longest that timing one process may take.


def _serve(*arguments):
    from benchmarks import jobs  # Only workers import PyTorch, so the parent never touches the GPU.

    jobs.serve(*arguments)


class Worker:
    """A job in its own process. If it fails, hangs or crashes, the others carry on."""

    def __init__(self, kind, *arguments, label=None):
        self.kind, self.arguments, self.label = kind, arguments, label
        self.rows, self.process, self.stopped = [], None, False

    def ask(self, method, *options, seconds=STEP_SECONDS):
        if self.stopped:
            return
        if not self.process:
            spawn = multiprocessing.get_context("spawn")
            self.connection, theirs = spawn.Pipe()
            self.process = spawn.Process(target=_serve, args=(theirs, self.kind, *self.arguments))
            self.process.start()
            theirs.close()
        try:
            self.connection.send((method, *options))
            answer = self.connection.recv() if self.connection.poll(max(seconds, 0)) else f"{method} ran out of time"
        except (EOFError, OSError):
            self.process.join(5)
            answer = f"the process ended in {method} with status {self.process.exitcode}"
        if isinstance(answer, str):
            self.stop()
            self.rows = [*self.rows, dataclasses.replace(self.label, error=answer)] if self.label else []
        else:
            self.rows = answer

    def stop(self):
        self.stopped = True
        if self.process:
            self.process.kill()
            self.process.join()
