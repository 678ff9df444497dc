"""Every key of a training run. The docstrings are what `--help` shows."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pacfno.config import ModelConfig, Section


def _ordered(workers: Any) -> Any:
    if isinstance(workers, tuple) and workers[0] > workers[1]:
        raise ValueError("the least number of workers comes first, as in [2,8]")
    return workers


Share = Annotated[float, Field(ge=0, le=1)]
Resolution = Annotated[int, Field(ge=4)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Workers = Annotated[PositiveInt | tuple[PositiveInt, PositiveInt] | None, AfterValidator(_ordered)]
Precision = Literal["auto", "bf16", "fp16", "fp32"]


class StageConfig(Section):
    epochs: NonNegativeFloat = 0
    """Passes over the training split; 0 skips the stage."""
    min_steps: NonNegativeInt = 0
    """Lengthens the stage on a small data set."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate of a new head and, times optimizer.front_lr_scale, of the front."""
    backbone_lr: NonNegativeFloat | None = None
    """The backbone's; null means lr, and 0 freezes it."""
    warmup: Share = 0.1
    """The share of the stage over which the rates rise."""
    decay: Literal["cosine", "step"] = "cosine"
    """cosine, to zero, or step."""
    decay_every: PositiveFloat = 30
    """Under step decay, the rates fall to a tenth after each so many epochs."""
    decay_at: tuple[PositiveFloat, ...] = ()
    """Or after these epochs."""


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """adamw or sgd."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: NonNegativeFloat = 0.01
    """Applies to the backbone's weights and to the front's spectral weights."""
    decay_norms: bool = False
    """Decay the backbone's norms and biases too."""
    front_lr_scale: PositiveFloat = 1
    """The front learns at this times the stage's lr."""
    spectral_lr_scale: PositiveFloat = 1
    """The front's spectral weights, R, learn at this times the rest of it."""
    clip: PositiveFloat | None = None
    """The largest gradient norm."""
    accumulate: PositiveInt = 1
    """Each worker takes its share of a batch in this many passes, to save memory."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of a moving average of the weights, which is then what is validated and saved."""


class AugmentConfig(Section):
    smallest_crop: Annotated[float, Field(gt=0, le=1)] = 0.08
    """The least share of an image's area that a random crop covers."""
    flip: bool = True
    """Mirror half of the images."""
    policy: Literal["imagenet", "rand", "trivial"] | None = None
    """AutoAugment (imagenet), RandAugment (rand) or TrivialAugment (trivial)."""
    erasing: Share = 0
    """The probability of random erasing."""
    mixup: NonNegativeFloat = 0
    """Mixup's alpha."""
    cutmix: NonNegativeFloat = 0
    """CutMix's alpha. With mixup too, each step draws one of them."""
    label_smoothing: Share = 0
    """The share of a label's weight that is spread over all classes."""


class CheckpointConfig(Section):
    every_minutes: PositiveFloat = 10
    """The time between checkpoints. There is also one at the end of each epoch and stage."""
    every_steps: PositiveInt | None = None
    """Also save after each so many steps."""
    keep: PositiveInt = 2
    """How many to keep."""


class LoaderConfig(Section):
    processes: NonNegativeInt | None = None
    """Decoding processes for each worker; by default its spare cores on a GPU, and none on a CPU."""
    cache_gb: NonNegativeFloat = 0
    """The most that each node keeps on its disk of shards on S3."""


class Config(Section):
    data: str = "demo"
    """A shard set (folder or s3://), a source that `pacfno shard` reads, or demo."""
    out: str | None = None
    """The run folder, local or s3://; by default under PACFNO_STORAGE, named for the configuration."""
    workers: Workers = None
    """A number, or [min,max] for an elastic run; by default every GPU."""
    seed: Seed = 0
    """Decides the starting weights, the sample order and the augmentation."""
    batch_size: PositiveInt = 256
    """Images in a step, over all workers."""
    resolutions: tuple[Resolution, ...] = (32, 64, 128)
    """Stage 2 trains at, and validation measures, those below the model's size, and that size."""
    distill: NonNegativeFloat = 0
    """The weight, beside the labels' 1, of the original network's answer at full size, if it knows the classes."""
    precision: Precision = "auto"
    """auto, bf16, fp16 or fp32."""
    compile: bool = True
    """Run the backbone through torch.compile on a GPU."""
    sync_batchnorm: bool = False
    """Take batch statistics over all GPUs."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Validate on this share of each training class (at most 50 images), and do not train on it."""
    validate_every: PositiveFloat | None = None
    """Epochs between validations. There is always one before training and after each stage."""
    log_every: PositiveInt = 10
    """Steps between lines of metrics.jsonl."""
    retries: NonNegativeInt = 3
    """Restarts after a crash. Those after an announced pre-emption are not counted."""
    model: ModelConfig = ModelConfig()
    stage1: StageConfig = StageConfig()
    stage2: StageConfig = StageConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    augment: AugmentConfig = AugmentConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    loader: LoaderConfig = LoaderConfig()


# Where and how a run is carried out, not what it trains. These may change when it is resumed.
# The data is compared by its content, not by its path.
OPERATIONAL = (
    "data", "out", "workers", "precision", "compile", "validate_every", "log_every", "retries",
    "optimizer.accumulate", "checkpoint", "loader",
)  # fmt: skip


def is_operational(key: str) -> bool:
    return key in OPERATIONAL or key.partition(".")[0] in OPERATIONAL
