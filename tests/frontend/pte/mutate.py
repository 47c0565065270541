"""Loads seeded mutations of the samples: `python mutate.py COUNT [SEED]`.

Prints how many loaded, how many were refused, and by how many megabytes the process grew. Any error that is not a
refusal ends it. It is a process of its own so that a crash or its peak memory belongs to nothing else.
"""

import random
import resource
import shutil
import struct
import sys
import tempfile
import warnings
from pathlib import Path

from pumice.errors import FileFormatError, LoweringError
from pumice.frontend import pte

SAMPLES = Path(__file__).parent / "samples"
WORDS = (0, 1, 2, 3, 255, 65_535, 2**24, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1)


def mutate(data, rng):
    if rng.random() < 0.05:
        return data[: rng.randrange(len(data))]
    # Structure is mostly small numbers, so the bytes that are not zero but lie beside zeros are its fields.
    fields = [at for at in range(len(data) - 4) if data[at] and not data[at + 1]]
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.choice(fields) if rng.random() < 0.7 else rng.randrange(len(data) - 4)
        match rng.randrange(3):
            case 0:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at] = (data[at] + rng.choice((-4, -1, 1, 4))) % 256
            case 2:
                struct.pack_into("<I", data, at & ~3, rng.choice(WORDS))
    return data


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main(count, seed=0):
    warnings.simplefilter("ignore")
    files = sorted(SAMPLES.glob("*.pt[ed]"))
    pte.load(SAMPLES / "dynamic_shapes.pte")
    loaded, before = 0, peak_megabytes()
    for number in range(seed, seed + count):
        rng = random.Random(number)
        victim = rng.choice(files)
        with tempfile.TemporaryDirectory() as folder:
            for file in SAMPLES.glob(f"{victim.stem}.pt[ed]"):
                shutil.copy(file, folder)
            Path(folder, victim.name).write_bytes(mutate(bytearray(victim.read_bytes()), rng))
            program = Path(folder, victim.name).with_suffix(".pte")
            try:
                pte.describe(program)
                pte.load(program)
                loaded += 1
            except (FileFormatError, LoweringError):
                pass
            except Exception as error:
                error.add_note(f"with seed {number}, in {victim.name}")
                raise
    print(loaded, count - loaded, peak_megabytes() - before)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
