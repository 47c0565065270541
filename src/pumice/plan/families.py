"""What Vulkan does not say of a GPU, and tiles depend on: its registers, its best subgroup width, and its rates.

Budgets of registers were measured on each vendor's compiler in Mesa, and `scripts/vendors` checks them. A core's other
figures are rounded from what vendors publish. Only NVIDIA's have been timed, on an H100.
"""

import re
from dataclasses import dataclass, replace

from pumice.plan.target import Core, Target

AMD, APPLE, ARM, INTEL, NVIDIA, QUALCOMM = 0x1002, 0x106B, 0x13B5, 0x8086, 0x10DE, 0x5143


@dataclass(frozen=True)
class Family:
    name: str
    subgroup_size: int  # The width to pin, where there is a choice.
    registers: int  # Words for each thread at that width.
    core: Core
    splits_registers: bool = False  # A subgroup's registers are fixed, so a wider one has fewer for each thread.

    def budgeted(self, target: Target) -> Target:
        wider = (target.subgroup_size or 0) // self.subgroup_size if self.splits_registers else 1
        return replace(target, family=self.name, registers=self.registers // max(wider, 1), core=self.core)


def _core(
    registers: int, shared_kib: int, products: int, matrix_products: int, bandwidth: int, fragments: int = 100
) -> Core:
    """Latencies are taken to be as many cycles as an H100's, so a slower core has less to do in one."""
    threads, work = (x * products // Core.products for x in (Core.threads, Core.dispatch_work))
    return Core(registers, shared_kib << 10, threads, products, matrix_products, bandwidth, work, fragments)


FAMILIES = {
    family.name: family
    for family in (
        Family("nvidia", 32, 255, Core()),
        Family("nvk", 32, 224, Core()),  # The same GPUs under Mesa, whose compiler needs more for the same tiles.
        # Of AMD's 256 registers, its compiler needs some slack.
        Family("rdna", 32, 224, _core(65536, 64, 64, 256, 128, 130)),
        Family("rdna4", 32, 224, _core(65536, 64, 64, 512, 128, 115)),
        Family("gcn", 64, 224, _core(65536, 64, 64, 64, 128)),
        Family("xe", 8, 128, _core(114688, 64, 128, 128, 128), splits_registers=True),
        Family("xe2", 16, 128, _core(131072, 128, 128, 1024, 128, 200), splits_registers=True),
        Family("apple", 32, 128, _core(53248, 64, 128, 128, 128)),
        # Two thirds of a thread's 192 registers, and of a core's: its compiler spends the rest on loading early.
        Family("adreno", 64, 128, _core(32768, 32, 256, 256, 128)),
        Family("mali", 16, 64, _core(65536, 32, 64, 64, 64)),
        # For a target that stands for many devices, the least of theirs.
        Family("desktop", 32, 128, _core(32768, 64, 128, 1024, 128)),
        Family("phone", 32, 64, _core(32768, 32, 128, 128, 64)),
        Family("software", 32, 255, Core()),
    )
}

_VENDORS = {NVIDIA: "nvidia", APPLE: "apple", QUALCOMM: "adreno", ARM: "mali"}

# NVIDIA, AMD and Arm state their cores through Vulkan. Where a name covers several chips, this is the largest.
_CORES = (
    (r"Apple M\d+ Ultra", 64),
    (r"Apple M1 Max", 32),
    (r"Apple M\d+ Max", 40),
    (r"Apple M1 Pro", 16),
    (r"Apple M\d+ Pro", 20),
    (r"Apple M1\b", 8),
    (r"Apple M\d", 10),
    (r"Apple A\d", 5),
    (r"Adreno.* (7[45]\d|8\d\d|X1)", 6),
    (r"Adreno.* 73\d", 4),
    (r"Adreno.* 6[56]\d", 3),
    (r"Adreno.* (6[2-4]\d|7[0-2]\d)", 2),
    (r"Adreno.* 6[01]\d", 1),
    (r"Intel.* A770", 32),
    (r"Intel.* A7[35]0", 28),
    (r"Intel.* A5[578]0", 24),
    (r"Intel.* A3\d0", 8),
    (r"Intel.* (B580|B60)\b", 20),
    (r"Intel.* B570", 18),
    (r"Intel.* B50\b", 16),
    (r"Intel.* Iris.* Xe", 6),
    (r"Intel.* (U?HD|Iris.*) Graphics", 2),
)


def family_of(vendor: int, name: str, narrowest_subgroup: int, *, software: bool) -> Family:
    """`narrowest_subgroup` is zero where it is unknown. A GPU that is in no family is given the least room."""
    if software:
        return FAMILIES["software"]
    if vendor == AMD:
        newer = re.search(r"GFX12|RX 9\d{3}|R9\d{3}", name)  # From RDNA 4 on, operands are not held twice.
        return FAMILIES["gcn" if narrowest_subgroup == 64 else "rdna4" if newer else "rdna"]
    if vendor == INTEL:
        return FAMILIES["xe2" if narrowest_subgroup >= 16 else "xe"]
    if vendor == NVIDIA and "NVK" in name:
        return FAMILIES["nvk"]
    if name.startswith("Apple "):  # Mesa's driver for them gives its own number as the vendor's.
        return FAMILIES["apple"]
    return FAMILIES[_VENDORS.get(vendor, "phone")]


def known_cores(name: str) -> int | None:
    return next((cores for pattern, cores in _CORES if re.search(pattern, name)), None)
