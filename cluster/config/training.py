"""Every key of a training run. The docstrings are what `--help` shows."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from data_shards.options import SourceOptions
from pacfno.config import ModelConfig, Part, Section

MIN_RESOLUTION = 4
MAX_RESOLUTION, MAX_RESOLUTIONS, MAX_WORKERS, MAX_BATCH, MAX_EPOCHS = 4096, 32, 4096, 65_536, 100_000


def _ordered(workers: Any) -> Any:
    if isinstance(workers, tuple) and workers[0] > workers[1]:
        raise ValueError("the least number of workers comes first, as in [2,8]")
    return workers


def _rising(bounds: Any) -> Any:
    if bounds is not None and len(bounds) != 2:
        raise ValueError("give the least and the most, or null for none")
    if bounds and bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


Bound = TypeVar("Bound")
Range = Annotated[tuple[Bound, ...] | None, AfterValidator(_rising)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Resolution = Annotated[int, Field(ge=MIN_RESOLUTION, le=MAX_RESOLUTION)]
Resolutions = Annotated[tuple[Resolution, ...], Field(max_length=MAX_RESOLUTIONS)]
BatchSize = Annotated[int, Field(gt=0, le=MAX_BATCH)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
WorkerCount = Annotated[int, Field(gt=0, le=MAX_WORKERS)]
Workers = Annotated[WorkerCount | tuple[WorkerCount, WorkerCount] | None, AfterValidator(_ordered)]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Device = Literal["auto", "cpu", "gpu"]


class StageConfig(Section):
    epochs: Annotated[float, Field(ge=0, le=MAX_EPOCHS)] = 0
    """Epochs to train; 0 skips the stage."""
    min_steps: NonNegativeInt = 0
    """Minimum number of steps, which lengthens the stage on a small data set."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate of a new head and, times optimizer.front_lr_scale, of the front."""
    backbone_lr: NonNegativeFloat | None = None
    """Peak learning rate of the backbone; null means lr, and 0 freezes it."""
    warmup: Fraction = 0.1
    """Warm-up, as a fraction of the stage."""
    decay: Literal["cosine", "step"] = "cosine"
    """Learning-rate schedule."""
    decay_every: PositiveFloat = 30
    """Step decay: epochs between drops of the learning rate to a tenth."""
    decay_at: tuple[PositiveFloat, ...] = ()
    """Step decay: milestone epochs, in place of decay_every."""


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """Optimiser."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's beta1."""
    weight_decay: NonNegativeFloat = 0.01
    """Weight decay of the backbone's weights and the front's spectral weights."""
    decay_norms: bool = False
    """Apply weight decay to the backbone's norms and biases too."""
    new_head_lr_scale: PositiveFloat = 1
    """Learning-rate multiplier for a pretrained backbone under a new head, which has more to learn."""
    front_lr_scale: PositiveFloat = 1
    """Learning-rate multiplier for the front."""
    spectral_lr_scale: PositiveFloat = 1
    """Further learning-rate multiplier for the front's spectral weights."""
    clip: PositiveFloat | None = None
    """Clip the gradient norm to this."""
    accumulate: BatchSize = 1
    """Gradient accumulation steps. They save memory; the batch size stays the same."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Decay of the weights' exponential moving average, which is then what is validated and saved."""


class AugmentConfig(Section):
    smallest_crop: Annotated[float, Field(gt=0, le=1)] = 0.08
    """Minimum scale of the random resized crop, as a fraction of the image's area."""
    flip: bool = True
    """Random horizontal flip."""
    policy: Literal["imagenet", "rand", "trivial"] | None = None
    """AutoAugment (imagenet), RandAugment (rand) or TrivialAugment (trivial)."""
    erasing: Fraction = 0
    """Random erasing probability."""
    mixup: NonNegativeFloat = 0
    """Mixup alpha."""
    cutmix: NonNegativeFloat = 0
    """CutMix alpha. With mixup too, each step draws one of them."""
    label_smoothing: Fraction = 0
    """Label smoothing."""
    transform: Part | None = None
    """Your own transform of each training crop, as module:name; it takes and gives uint8 (3, h, w)."""


class DegradeConfig(Section):
    probability: Fraction = 0
    """Fraction of training images that pass through the camera model. 0 turns off all of degrade, in validation too."""
    full_size_probability: Fraction | None = None
    """That fraction in the steps at the model's own size; null means probability."""
    distortions: Fraction = 0
    """Fraction of those steps' images that first get a random warp, texture, tone curve or wave."""
    strength: Annotated[float, Field(gt=0, le=4)] = 1
    """Multiplier for the strength of every degradation."""
    haze: Range[Fraction] = (0.2, 0.75)
    """Range of the haze's opacity. For each degradation, null turns it off."""
    contrast: Range[Fraction] = (0.08, 0.7)
    """Range of the fraction of contrast that is kept."""
    exposure: Range[Annotated[float, Field(ge=-1, le=1)]] = (-0.2, 0.4)
    """Range of the brightness offset, where 1 is white."""
    blur: Range[Annotated[float, Field(ge=0, le=32)]] = (0.5, 6)
    """Range of the Gaussian blur's sigma, in pixels of a 224-px picture."""
    noise: Range[Annotated[float, Field(ge=0, le=255)]] = (5, 90)
    """Range of the noise's sigma at 224 px, in levels of 255."""
    noise_falloff: Fraction = 0.6
    """At r px the noise is scaled by (r / 224) to this power; 0 keeps it the same at every resolution."""
    jpeg: Range[Annotated[float, Field(ge=1, le=100)]] = (12, 80)
    """Range of the JPEG quality."""

    def at_full_size(self) -> Self:
        own = self.full_size_probability
        return self if own is None else self.model_copy(update={"probability": own})

    def always(self) -> Self:
        return self.model_copy(update={"probability": 1.0})


class CheckpointConfig(Section):
    every_minutes: PositiveFloat = 10
    """Minutes between checkpoints. There is also one at the end of each epoch and stage."""
    every_steps: PositiveInt | None = None
    """Also save a checkpoint every N steps."""
    keep: PositiveInt = 2
    """Number of checkpoints to keep."""


class LoaderConfig(Section):
    processes: Annotated[int, Field(ge=0, le=256)] | None = None
    """Data-loading processes for each worker; by default its spare cores on a GPU, and none on a CPU."""
    cache_gb: NonNegativeFloat = 0
    """Size of each node's disk cache of shards on S3, in GB."""


class Config(Section, SourceOptions):
    data: str = "demo"
    """A folder of images, a data set as downloaded, a shard set (folder or s3://), or demo."""
    out: str | None = None
    """Run folder, local or s3://; by default under PACFNO_STORAGE, named for the configuration."""
    workers: Workers = None
    """DDP workers: a number, or MIN MAX for an elastic run; by default one a GPU, or two on CPUs."""
    device: Device = "auto"
    """auto uses GPUs if the machine or cluster has any, or can launch some."""
    seed: Seed = 0
    """Random seed for the initial weights, the sample order and the augmentation."""
    batch_size: BatchSize = 256
    """Global batch size, over all workers."""
    resolutions: Resolutions = (32, 64, 128)
    """Low resolutions for stage 2 and validation, beside the model's own size."""
    native_sizes: bool = False
    """Stage 2 also trains at the sizes that the images have, where those are below the model's."""
    fit_size: bool = False
    """Choose an unset model.size from the images' own sizes, or take that of the run in model.pretrained."""
    teacher: str | None = None
    """The model to distil from, which sees the clean crop; by default the starting weights."""
    unlabelled: str | None = None
    """A folder of further training images, which only the teacher labels."""
    distill: NonNegativeFloat = 0
    """Distillation loss weight, for a teacher that knows the classes."""
    distill_features: NonNegativeFloat = 0
    """Loss weight for matching the teacher's feature maps, stage by stage."""
    zero_head: bool = False
    """Initialise a new head with zeros."""
    blend: Annotated[float, Field(ge=0, lt=1)] = 0
    """After the last step, move the weights this far back to the starting ones (WiSE-FT), unless the head is new."""
    loss: Part | None = None
    """Your own loss in place of cross-entropy, as module:name; it takes logits and targets."""
    balance: bool | Literal["auto"] = False
    """Logit adjustment, so that rare classes count as much as common ones: true, false, or auto from 5 to 1."""
    group_by_aspect: bool = False
    """Make a detector's batches of images with like aspect ratios, which need less padding."""
    precision: Precision = "auto"
    """Mixed precision; auto is the fastest type that the hardware has."""
    compile: bool = True
    """Compile the front, the backbone and the teacher with torch.compile, on a GPU."""
    sync_batchnorm: bool = False
    """Use SyncBatchNorm across GPUs."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Validate on this fraction of each training class (at most 50 images), and do not train on it."""
    validate_every: PositiveFloat | None = None
    """Epochs between validations. There is always one before training and after each stage."""
    curve_points: Annotated[int, Field(ge=0, le=1000)] = 0
    """Brief validations to spread over the run, for its curves, unless validate_every is set."""
    keep_best: bool = False
    """Keep the model of the step that does best on held-out training images, in place of the last."""
    patience: PositiveInt | None = None
    """Early stopping: keep the best, and end after this many validations without a better score."""
    track: tuple[Literal["wandb", "mlflow"], ...] = ()
    """Experiment trackers to log to, each set up by its own environment variables."""
    trust_code: bool = False
    """Let model.pretrained or the teacher import the backbone or front of your own that it names."""
    log_every: PositiveInt = 10
    """Logging interval, in steps."""
    retries: NonNegativeInt = 3
    """Restarts after failures since the last checkpoint. An announced pre-emption is no failure."""
    model: ModelConfig = ModelConfig()
    stage1: StageConfig = StageConfig()
    stage2: StageConfig = StageConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    augment: AugmentConfig = AugmentConfig()
    degrade: DegradeConfig = DegradeConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    loader: LoaderConfig = LoaderConfig()

    @property
    def selects(self) -> bool:
        """Whether the run chooses its best step."""
        return self.keep_best or bool(self.patience)


# Where and how a run is carried out, not what it trains. These may change when it is resumed.
# The data is compared by its content, not by its path.
OPERATIONAL = (
    "data", "unlabelled", "out", "workers", "device", "precision", "compile", "validate_every", "log_every", "retries",
    "curve_points", "track", "trust_code", "optimizer.accumulate", "checkpoint", "loader", *SourceOptions.model_fields,
)  # fmt: skip


def is_operational(key: str) -> bool:
    return key in OPERATIONAL or key.partition(".")[0] in OPERATIONAL


def ignored_keys(values: Mapping[str, Any]) -> dict[str, str]:
    """Schedule keys that do nothing beside the other `values`, each with the option that would make it count."""
    cures: dict[str, str] = {}
    for stage in ("stage1", "stage2"):
        if values[f"{stage}.decay"] != "step":
            cures |= dict.fromkeys((f"{stage}.decay_at", f"{stage}.decay_every"), f"--{stage}.decay step")
        elif values[f"{stage}.decay_at"]:
            cures[f"{stage}.decay_every"] = f"--{stage}.decay_at []"
    return cures
