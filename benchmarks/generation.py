"""Times `pumice.from_pretrained` and `generate` beside llama.cpp on Vulkan, on the same GGUF files of seeded weights.

  python -m benchmarks.generation --llama DIR
  python -m benchmarks.generation 1b:Q4_K:decode,prompt

A case is SHAPE:TYPE, and perhaps some of the measures:

  decode  tokens a second, for 128 from an empty cache
  prompt  tokens a second, for a prompt of 512
  depth   tokens a second, for 128 after 4,000
  batch   tokens a second, for 128 in each of 8 sequences after 128
  warm    seconds from a new process to its first token, with the caches that the first process left

That first process starts with empty caches, and its time is given too. Those of all cases prepare side by side. All
else is timed while the others sleep. It needs Linux, and room in TMPDIR for the files: 22 GB by default.
"""

import argparse
import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import seeded_gguf

STANDARD = ("8b:Q4_K", "8b:F16:decode,prompt", "1b:Q4_K:decode,prompt")
RATES = ("decode", "prompt", "depth", "batch")
NEW, PROMPT, DEPTH, ROWS = 128, 512, 4000, 8
_SECONDS = 600  # For any one step.


class Case(NamedTuple):
    shape: str
    kind: str
    measures: tuple[str, ...]

    @staticmethod
    def parse(text):
        shape, kind, *chosen = text.split(":")
        measures = tuple(chosen[0].split(",")) if chosen else (*RATES, "warm")
        if shape not in seeded_gguf.SHAPES or kind not in seeded_gguf.KINDS or {*measures} - {*RATES, "warm"}:
            raise ValueError(text)
        return Case(shape, kind, measures)

    @property
    def name(self):
        return f"{self.shape}-{self.kind}"


class HostMemory(threading.Thread):
    """The peak of what this process holds, mapped files aside where the system tells them apart."""

    peak, is_wanted = 0, True

    def run(self):
        while self.is_wanted:
            status = Path("/proc/self/status").read_text()
            found = re.search(r"RssAnon:\s*(\d+)", status) or re.search(r"VmRSS:\s*(\d+)", status)
            self.peak = max(self.peak, 1024 * int(found[1]))
            time.sleep(0.1)


def rate(model, measure, runs):
    import torch

    def seconds(tokens, new):
        start = time.perf_counter()
        made = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new, do_sample=False)
        assert made.shape[1] == tokens.shape[1] + new
        return time.perf_counter() - start

    shape = {"decode": (1, 1), "prompt": (1, PROMPT), "depth": (1, DEPTH), "batch": (ROWS, NEW)}[measure]
    tokens, rates = torch.randint(model.config.vocab_size, shape), []
    for _ in range(1 + runs):  # The first records the commands.
        if measure == "prompt":
            model.reset()
            rates.append(PROMPT / seconds(tokens, 1))
        else:  # From the second run on, the cache holds the prompt for both calls.
            rates.append(len(tokens) * NEW / (seconds(tokens, 1 + NEW) - seconds(tokens, 1)))
    return statistics.median(rates[1:])


def serve(path, caches, started, pipe):
    """Gets ready and reports. Then it times what it is asked to."""
    os.environ.update(
        dict.fromkeys(("PUMICE_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"), caches)
    )
    (memory := HostMemory(daemon=True)).start()
    import pumice

    model = pumice.from_pretrained(path, fallback="error")
    import torch

    model.generate(tokens := torch.ones(1, 8, dtype=torch.int64), attention_mask=tokens, max_new_tokens=2)
    pipe.send({"seconds": time.time() - started, "host_bytes": memory.peak, "device": model.report().target})
    memory.is_wanted = False
    measures, runs = pipe.recv()
    pipe.send({x: rate(model, x, runs) for x in measures} | {"precision": model.report().precision})


def hold_clock(pipe):
    """Without a CUDA context, an NVIDIA GPU under light load may lower its clock, for the peer too."""
    import torch

    _held = torch.zeros(1, device="cuda") if torch.cuda.is_available() else None
    pipe.recv()


class Process:
    def __init__(self, function, *arguments):
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=function, args=(*arguments, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, *request):
        """Empty if it failed, which it has then said itself."""
        with contextlib.suppress(EOFError, OSError):
            if request:
                self.pipe.send(request)
            if self.pipe.poll(_SECONDS):
                return self.pipe.recv()
        return {}

    def stop(self):
        self._process.kill()
        self._process.join()


def llama_rates(folder, path, measures, runs):
    def rows(program, *words):
        command = [folder / program, "-m", path, "-ngl", 999, *words]
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=_SECONDS, check=False)
        if done.returncode:
            print(f"{program} failed: {done.stderr[-500:]}", file=sys.stderr)
        return [json.loads(x) for x in re.findall(r"^\{.*\}", f"{done.stdout}\n{done.stderr}", re.M)]

    found = {}
    tests = {(0, 0): "decode", (PROMPT, 0): "prompt", (0, DEPTH): "depth"}  # By prompt and depth.
    if depths := sorted({depth for (_, depth), measure in tests.items() if measure in measures}):
        sizes = "-p", PROMPT * ("prompt" in measures), "-n", NEW, "-d", ",".join(map(str, depths))
        for row in rows("llama-bench", *sizes, "-fa", 1, "-r", runs, "-o", "jsonl"):
            if measure := tests.get((row["n_prompt"], row["n_depth"])):
                found[measure] = statistics.median(row["samples_ts"])
    if "batch" in measures:
        sizes = "-c", 4 * ROWS * NEW, "-npp", NEW, "-ntg", NEW, "-npl", ",".join([str(ROWS)] * 2)
        for row in rows("llama-batched-bench", *sizes, "-fa", "on", "--output-format", "jsonl"):
            found["batch"] = max(found.get("batch", 0), row["speed_tg"])  # The first also builds its pipelines.
    return found


def show(case, result):
    for measure in (x for x in RATES if x in case.measures):
        ours, theirs = (result[who].get(measure) for who in ("pumice", "llama"))
        cells = f"{ours:,.0f}" if ours else "failed", f"{theirs:,.0f}" if theirs else ""
        ratio = f"{ours / theirs:.2f}" if ours and theirs else ""
        print(f"| {case.name} | {measure}, tokens/s | {' | '.join(cells)} | {ratio} |")
    for start in (x for x in ("cold", "warm") if x in result):
        found = result[start]
        ready = f"{found['seconds']:.1f} s, {found['host_bytes'] / 1e9:.1f} GB" if found else "failed"
        print(f"| {case.name} | ready {start}, and the host's memory | {ready} | | |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.generation", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    choices = f"SHAPE is one of {', '.join(seeded_gguf.SHAPES)}; TYPE is one of {', '.join(seeded_gguf.KINDS)}"
    parser.add_argument("cases", nargs="*", type=Case.parse, default=[*map(Case.parse, STANDARD)], help=choices)
    parser.add_argument("--llama", type=Path, metavar="DIR", help="has llama-bench and llama-batched-bench")
    parser.add_argument("--files", type=Path, metavar="DIR", help="keep the GGUF files here, and use those it has")
    parser.add_argument("--runs", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--json", type=Path, help="write the measurements here")
    arguments = parser.parse_args()
    if arguments.llama and not (arguments.llama / "llama-bench").is_file():
        parser.error(f"{arguments.llama} has no llama-bench")

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        (files := arguments.files or Path(scratch)).mkdir(parents=True, exist_ok=True)

        def started(case):
            (caches := Path(scratch, case.name)).mkdir(exist_ok=True)
            process = Process(serve, files / f"{case.name}.gguf", str(caches), time.time())
            running.callback(process.stop)
            return process, process.ask()

        def prepared(case):
            if not (path := files / f"{case.name}.gguf").exists():
                seeded_gguf.write(partial := path.with_suffix(".part"), case.shape, case.kind)
                partial.rename(path)
            return started(case)

        if shutil.which("nvidia-smi"):
            running.callback(Process(hold_clock).stop)
        with concurrent.futures.ThreadPoolExecutor(len(arguments.cases)) as threads:
            ready = list(threads.map(prepared, arguments.cases))
        print(f"On {next((cold['device'] for _, cold in ready if cold), 'no device')}\n")
        print("| file | measure | Pumice | llama.cpp | ratio |\n" + "| --- " * 5 + "|", flush=True)
        results = {}
        for case, (process, cold) in zip(arguments.cases, ready, strict=True):
            rates = [x for x in case.measures if x in RATES]
            results[case.name] = result = {"cold": cold, "pumice": process.ask(rates, arguments.runs), "llama": {}}
            process.stop()
            if "warm" in case.measures:
                process, result["warm"] = started(case)
                process.stop()
            if arguments.llama:
                result["llama"] = llama_rates(arguments.llama, files / f"{case.name}.gguf", rates, arguments.runs)
            show(case, result)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    return not all(x["pumice"] and x.get("warm", True) for x in results.values())


if __name__ == "__main__":
    sys.exit(main())
