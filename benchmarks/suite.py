"""What is measured, and what a measurement holds."""

from dataclasses import dataclass

NETWORKS = ("minilm", "whisper_encode", "resnet50", "mobilenet_v2", "vit_base", "rf_detr", "smollm2_prefill")
STANDARD = (*NETWORKS, "rife_warp", "minilm:32", "resnet50:32")
HEAVY = ("sd_unet", "sd_vae", "dit", "upscaler", "whisper_medium", "bert_batch", "llama_prefill")
VARIED = (
    *("swin", "segformer", "sam_encoder", "efficientnet", "depth_anything"),
    *("wav2vec2", "conformer", "hifigan", "videomae", "r3d", "gcn", "gat"),
)
LARGE = (*HEAVY, *VARIED)  # Their references would take a CPU minutes.
SUITES = {"networks": NETWORKS, "heavy": HEAVY, "varied": VARIED}
FULL = (
    *(f"{model}@fp16+tuned,fp32+tuned" for model in NETWORKS),
    *(f"{model}@fp16+tuned" for model in ("minilm:32", "resnet50:32", "bert_base", "convnext_tiny")),
    "rife_warp@fp16,fp32",
    *(f"{model}@fp16+no-matrix+no-matrix2,fp16+texture" for model in ("minilm", "resnet50")),
    "whisper_encode@fp16+texture",
)


@dataclass(frozen=True)
class Variant:
    """A way to compile with Pumice, written as a precision and flags: `fp16+tuned+no-matrix2`."""

    precision: str
    tuned: bool = False
    texture: bool = False
    without: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text):
        precision, *flags = text.split("+")
        without = tuple(flag.removeprefix("no-") for flag in flags if flag.startswith("no-"))
        if precision not in ("fp16", "fp32") or len(without) + len({"tuned", "texture"} & set(flags)) != len(flags):
            raise ValueError(f"{text!r} is not fp16 or fp32, followed by any of +tuned, +texture and +no-FEATURE")
        return cls(precision, "tuned" in flags, "texture" in flags, without)

    def options(self):
        return {"precision": self.precision, "tune": self.tuned, "storage": "texture" if self.texture else "buffer"}

    def __str__(self):
        flags = ["tuned"] * self.tuned + ["texture"] * self.texture + [f"no-{name}" for name in self.without]
        return "+".join([self.precision, *flags])


@dataclass(frozen=True)
class Row:
    """One contender on one model."""

    model: str
    runtime: str  # "pumice" or "torch"
    name: str
    precision: str
    ms: float | None = None  # For Pumice, while some process holds a CUDA context, if the machine has CUDA.
    clock_mhz: int | None = None
    alone_ms: float | None = None  # Pumice with no CUDA context open on the GPU.
    alone_clock_mhz: int | None = None
    pinned_ms: float | None = None  # PyTorch from pinned inputs.
    cosine: float | None = None
    right: bool | None = None  # None where the outputs cannot be judged.
    dispatches: int | None = None
    host_ops: int | None = None
    memory: float | None = None  # Activation memory, over the most that is live at once.
    setup_s: float | None = None
    startup_s: float | None = None  # From `import pumice` to the first result, in a new process.
    error: str | None = None


@dataclass(frozen=True)
class LayerRow:
    """One drawn layer, with the GPU's time in microseconds."""

    number: int
    kind: str
    text: str
    us: float | None = None
    cuda_us: float | None = None
    kernels: str = ""
    error: str | None = None

    @property
    def ratio(self):
        return self.cuda_us and self.cuda_us / self.us
