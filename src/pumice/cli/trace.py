"""Profiles in the Trace Event format, which Perfetto opens and `pumice inspect --profile` reads back."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pumice.cli.text import operators
from pumice.errors import FileFormatError
from pumice.plan.model import Method, Plan, Segment, leaves
from pumice.runtime.profiling import Profile

_HOST, _GPU = 1, 2  # The trace's two tracks.


def _places(method: Method) -> dict[int, tuple[int, int]]:
    """The numbers of each dispatch's stage and of the dispatch in it, by its identity."""
    segments = ((number, stage) for number, stage in enumerate(leaves(method.stages)) if isinstance(stage, Segment))
    return {id(each): (number, at) for number, segment in segments for at, each in enumerate(segment.dispatches)}


def trace_text(profile: Profile, method: Method) -> str:
    def event(name: str, track: int, start: float, seconds: float, **args: object) -> dict[str, object]:
        return {"name": name, "ph": "X", "pid": 1, "tid": track, "ts": 1e6 * start, "dur": 1e6 * seconds, "args": args}

    places, tracks = _places(method), {_HOST: "A whole call", _GPU: "Dispatches, each timed alone"}
    events = [{"name": "thread_name", "ph": "M", "pid": 1, "tid": k, "args": {"name": v}} for k, v in tracks.items()]
    events.append(event(method.name, _HOST, 0, profile.call_seconds, gpu_us=1e6 * profile.gpu_seconds))
    events += [
        event(
            timed.kernel.name,
            _GPU,
            timed.start,
            timed.seconds,
            place=places[id(timed.dispatch)],
            operators=operators(timed.origins),
            sources=list(dict.fromkeys(origin.source for origin in timed.origins if origin.source)),
            bytes=timed.bytes,
            flops=timed.flops,
            groups=timed.groups,
        )
        for timed in profile.dispatches
    ]
    about = {"method": method.name, "sizes": dict(profile.sizes)}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about})


@dataclass(frozen=True)
class TracedTimes:
    method: str
    sizes: Mapping[str, int]
    times: Mapping[tuple[int, int], float]  # Microseconds, by place.
    kernels: Mapping[tuple[int, int], str]

    def fits(self, plan: Plan) -> bool:
        kernels = {
            (number, at): plan.kernels[dispatch.kernel].name
            for method in plan.methods
            if method.name == self.method
            for number, stage in enumerate(leaves(method.stages))
            if isinstance(stage, Segment)
            for at, dispatch in enumerate(stage.dispatches)
        }
        return all(kernels.get(place) == name for place, name in self.kernels.items())


def read_trace(path: Path) -> TracedTimes:
    try:
        trace = json.loads(path.read_bytes())
        events = {tuple(event["args"]["place"]): event for event in trace["traceEvents"] if "place" in event["args"]}
        times = {place: float(event["dur"]) for place, event in events.items()}
        if not all(0 <= time < math.inf for time in times.values()):
            raise ValueError
        sizes = {name: int(value) for name, value in trace["otherData"]["sizes"].items()}
        return TracedTimes(trace["otherData"]["method"], sizes, times, {at: e["name"] for at, e in events.items()})
    except OSError as error:
        raise FileFormatError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise FileFormatError(f"{path} is not a trace. Make one with `pumice profile MODEL --trace FILE`.") from None
