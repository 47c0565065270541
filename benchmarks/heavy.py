"""The seven models that fill a GPU, in fp16, beside PyTorch's best CUDA mode. Three of them need diffusers.

  python -m benchmarks.heavy
  python -m benchmarks.heavy sd_unet sd_vae --peers graph --profile dispatches.txt

It takes the options of `python -m benchmarks`. torch.compile needs minutes to prepare, and the rest under one.
"""

import sys

from benchmarks.__main__ import main
from benchmarks.suite import HEAVY

if __name__ == "__main__":
    sys.exit(main(HEAVY, variants=["fp16"], peers=["graph", "compile"]))
