"""How a kernel turns floats into halves: rounded to nearest even, and with those that are too large reported.

Each thread keeps one running word for each site, and tests it once, when it has done its work.
"""

from collections.abc import Callable, Iterator, Sequence

from pumice.ir.graph import STATUS, Node, Role, Tensor
from pumice.ir.index import Index
from pumice.kernels.codegen.storage import Storage
from pumice.kernels.launch import FIRST_SITE, Site
from pumice.plan.families import NVIDIA
from pumice.plan.target import Target


class Narrowing:
    def __init__(self, node: Node, target: Target, storage: Storage, push: Callable[[Index], str]) -> None:
        self._storage, self._push = storage, push
        self._shares_status = node.reports
        self.packing_rounds = (target.vendors or (target.vendor_id,)) == (NVIDIA,)  # To nearest even, by itself.
        # An infinity in a cache would outlive the call, and make NaN of a later one that gives it no weight.
        self._saturates = any(x.role is Role.STATE for x in node.writes)
        self._sites: list[Site] = []
        self._used = False

    @property
    def sites(self) -> tuple[Site, ...]:
        return tuple(self._sites)

    def converted(self, value: str, *, may_overflow: bool, coarse: bool) -> str:
        """What to pack for a float that may not be a half yet."""
        wanted = {"saturated": self._saturates and may_overflow, "rounded": not (self.packing_rounds or coarse)}
        for step in filter(wanted.get, wanted):
            value, self._used = f"halves::{step}({value})", True
        return value

    def watch(self, stored: Tensor | None, values: Sequence[str]) -> Iterator[str]:
        """Statements that take note of values that are about to be stored, or else multiplied, as halves."""
        site = stored and stored.whole
        for value in dict.fromkeys(values):
            if site not in self._sites:
                self._sites.append(site)
            least = f"least_excess{self._sites.index(site)}"
            yield f"{least} = min({least}, halves::excess({value}));"

    def definitions(self) -> Iterator[str]:
        """With `report_overflows()`, which every thread calls last."""
        if self._used or self._sites:
            yield "import halves;"
        lines = []
        if self._sites or self._shares_status:
            word = f"{self._storage.view(STATUS, 'uint', writes=True)}[3]"
            # The validation layer takes a kernel that only reads the status for one that races with the others.
            lines = [] if self._sites else [f"if ({word} == 1u) InterlockedMax({word}, 1u);"]
        for number in range(len(self._sites)):
            yield f"static uint least_excess{number} = halves::NOTHING_SEEN;"
            claim = f"InterlockedMax({word}, ~uint({self._push(FIRST_SITE)} + {number}));"
            lines.append(f"if (halves::overflowed(least_excess{number})) {claim}")
        yield "\n".join(("[ForceInline] void report_overflows()\n{", *(f"    {line}" for line in lines), "}"))
