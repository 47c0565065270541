"""Verdicts, and the file that keeps them: a JSON object a line, so that runs can be resumed and concatenated."""

import dataclasses
import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Verdict(StrEnum):
    """An entry gets the last of these that any of its samples does."""

    UNEXPORTABLE = "no export"
    UNDEFINED = "undefined"
    GPU = "GPU"
    HOST = "host"
    REFUSED = "refused"
    WRONG = "wrong"
    CRASHED = "crashed"

    @property
    def severity(self):
        return list(Verdict).index(self)

    @property
    def counts(self):
        return self.severity >= Verdict.GPU.severity

    @property
    def fails(self):
        return self.severity >= Verdict.WRONG.severity


@dataclass(frozen=True)
class Job:
    entry: str
    dtype: str
    samples: int | None = None  # How many to draw; None is all.
    seed: int = 0
    dynamic: bool = False  # Every size that export can leave open is, with no upper bound.
    gradients: bool = False  # They are compared, instead of the results.


@dataclass(frozen=True)
class Result:
    job: Job
    verdict: Verdict
    detail: str = ""
    compared: int = 0  # Samples whose values were compared with PyTorch's.
    machine: str = ""
    seconds: float = 0.0
    on_gpu: int = 0  # Samples that were right with no host operator,
    counted: int = 0  # of so many with a verdict that counts.

    @property
    def key(self):
        return self.job.entry, self.job.dtype

    def __str__(self):
        return f"{self.verdict:9} {self.job.entry} {self.job.dtype}  {self.detail}".rstrip()


def read(path: Path):
    """The newest result for each entry and dtype."""
    results = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            fields = json.loads(line)
        except json.JSONDecodeError:
            continue  # The run was killed while writing it.
        result = Result(**fields | {"job": Job(**fields["job"]), "verdict": Verdict(fields["verdict"])})
        results[result.key] = result
    return results


def append(path: Path, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(dataclasses.asdict(result)), file=file)
