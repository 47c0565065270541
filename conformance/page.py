"""The results as a summary table, and as docs/operators.md."""

import collections
import textwrap

from conformance.results import Verdict

_INTRODUCTION = """\
# Operators

Pumice keeps no list of supported operators: one is supported when its kernel can be generated. This page is a
measurement, written by `python -m conformance` from the samples of OpInfo, PyTorch's database of operator tests.
"""
_NOTES = """\
## Notes

- **Recurrent layers** (`LSTM`, `GRU`, `RNN`) are not in OpInfo, and have tests of their own. A layer's time loop is one
  kernel, and its length may be dynamic if `pumice.compile` is given the module: `torch.export` alone fixes the length.
  A layer of more than 192 units and at most 512 steps is unrolled instead, to use the whole device. A dynamic length
  needs 12 bytes of shared memory a unit (1,280 units in 16 KiB). Packed sequences do not export.
- **Resizing uint8 images** follows PyTorch's fixed-point arithmetic exactly where the device has float64. Elsewhere the
  weights come from float32, and a pixel can be one level off.
- **`grid_sample`** treats coordinates that are NaN or infinite as PyTorch's CPU kernels do.
"""
_METHOD = """\
## Method

Each sample's tensors become inputs of an exported module, which is compiled with the default options, run, and
compared with eager PyTorch on the CPU: shapes, dtypes, values, and any arguments that it mutates. An entry gets the
worst verdict of its samples, so one sample on the host makes the entry a host entry. A run that draws only some
samples can therefore overstate the share: `linalg.norm`, for one, needs the host only for norms that take singular
values. A random operator counts if some sample of it, such as an empty one, draws no numbers.

| verdict | meaning |
| --- | --- |
| GPU | right, with no host operator. An entry that takes no tensor may be folded to a constant while compiling |
| host | right, with some operator run by PyTorch. `report()` names it, and `fallback="error"` refuses it |
| refused | `compile` raised a `LoweringError` that does not report a bug |
| wrong | a result differs from PyTorch's |
| crashed | any other exception, a dead process, or a time or memory limit passed |
| no export | not counted: `torch.export` fails on every sample, or its program differs from eager in PyTorch itself |
| undefined | not counted: results are random or uninitialized, or the CPU has none. A wrong shape or a crash counts |

Integers and Booleans must be equal. Floats must be within the tolerance that PyTorch's tests give its own compiler
(in float32, 1.3e-5 relative plus 1.5e-5), or the entry's own where OpInfo states a wider one. Past that, the sample is
run again in float64, and passes only if it is within the same tolerance of that result, or at most three times as far
from it as eager is. Where sorts, medians and top-k may return any of several equal elements, indices are judged by the
elements that they point at.

```sh
python -m conformance --workers 16 --page docs/operators.md    # everything
python -m conformance 'fft\\..*' cumsum --dtypes half --samples 4 --seed 7
python -m conformance --dynamic --samples 4 --results dynamic.jsonl
python -m conformance --resume --retry wrong crashed
```

Results are appended to `.env/conformance.jsonl` as they come. `--beside` adds the totals of other such files to the
page, whose lists of entries come from the first table's run alone. `--help` has the other options. CI runs a seeded
slice, in `tests/test_conformance.py`.
"""


def _table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def _dtypes(results):
    return list(dict.fromkeys(result.job.dtype for result in results))


def summary(results):
    counted = [verdict for verdict in Verdict if verdict.counts]
    uncounted = [verdict for verdict in Verdict if not verdict.counts]
    rows = []
    for dtype in _dtypes(results):
        own = [result for result in results if result.job.dtype == dtype]
        tally = collections.Counter(result.verdict for result in own)
        total = sum(tally[verdict] for verdict in counted)
        share = f"**{tally[Verdict.GPU] / total:.1%}**" if total else "-"
        rows.append([dtype, total, share, *(tally[v] for v in counted + uncounted), sum(r.compared for r in own)])
    return _table(["dtype", "entries", "on the GPU", *counted, *uncounted, "samples compared"], rows)


def _runs(results):
    runs = collections.defaultdict(list)
    for result in results:
        if result.machine:
            runs[result.machine, result.job.samples, result.job.seed].append(result)
    rows = []
    for (machine, samples, seed), own in runs.items():
        entries = list(dict.fromkeys(f"`{result.job.entry}`" for result in own))
        which = ", ".join(entries) if len(entries) <= 8 else len(entries)
        rows.append([machine, which, f"up to {samples}" if samples else "all", seed, len(own)])
    return _table(["run on", "entries", "samples of each", "seed", "verdicts"], rows)


def _other_run(other, first):
    machines = " and ".join(dict.fromkeys(result.machine.partition(",")[0] for result in other if result.machine))
    yield "## With dynamic sizes" if other[0].job.dynamic else f"## On {machines}"
    yield summary(other)
    yield _runs(other)
    dtypes, done = _dtypes(other), {result.job.entry for result in other}
    if left := sorted({result.job.entry for result in first if result.job.dtype in dtypes} - done):
        yield _wrapped(f"This run lacks {', '.join(f'`{entry}`' for entry in left)}.")


def _wrapped(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def _exceptions(by_entry, verdicts, *, reasons):
    rows = []
    for entry, own in by_entry.items():
        for verdict in verdicts:
            if found := [result for result in own if result.verdict is verdict]:
                dtypes = "all" if len(found) == len(own) else ", ".join(_dtypes(found))
                reason = textwrap.shorten(found[0].detail, 140, placeholder=" ...").replace("|", "/")
                rows.append([f"`{entry}`", verdict, dtypes, reason if verdict in reasons else ""])
    return _table(["entry", "verdict", "dtypes", "reason"], rows) if rows else "None."


def page(results, others=()):
    """`others` are whole runs, such as on another device, that are only summed up."""
    by_entry = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: result.job.entry.lower()):
        by_entry[result.job.entry].append(result)
    on_gpu = [
        f"`{entry}`"
        for entry, own in by_entry.items()
        if {result.verdict for result in own if result.verdict.counts} == {Verdict.GPU}
    ]
    off_gpu = [Verdict.CRASHED, Verdict.WRONG, Verdict.REFUSED, Verdict.HOST]
    parts = [
        _INTRODUCTION.rstrip(),
        summary(results),
        _runs(results),
        *(part for other in others for part in _other_run(other, results)),
        _NOTES.rstrip(),
        _METHOD.rstrip(),
        "## Not wholly on the GPU",
        _exceptions(by_entry, off_gpu, reasons=off_gpu),
        "## Not counted",
        _exceptions(by_entry, [Verdict.UNEXPORTABLE, Verdict.UNDEFINED], reasons=[Verdict.UNDEFINED]),
        "## On the GPU in every dtype counted",
        _wrapped(", ".join(on_gpu)),
    ]
    return "\n\n".join(parts) + "\n"
