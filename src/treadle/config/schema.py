"""The one schema behind `fit`'s keywords, YAML keys and command-line overrides."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from treadle.names import comma_list
from treadle.redaction import without_credentials, without_secrets
from treadle.units import Interval, seconds


def _listed(value: Any) -> Any:
    return [] if value is None else comma_list(value)


def _timeless(value: int | str) -> int | str:
    if Interval.parse(value).unit == "second":
        raise ValueError("give steps or epochs, since only saving may go by the clock")
    return value


def _interval(value: int | str) -> int | str:
    Interval.parse(value)
    return value


def _shorthand(key: str) -> BeforeValidator:
    """Lets one value stand for a section that sets only `key`, and `true` for one that sets nothing."""

    def expand(value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return {key: value} if isinstance(value, (str, int, float, Path, type)) else value

    return BeforeValidator(expand)


Names = Annotated[list[str], BeforeValidator(_listed)]
Every = Annotated[int | str, AfterValidator(_timeless)]
Auto = Literal["auto"]
Mode = Literal["auto", "min", "max"]


class Section(BaseModel):
    """A group of settings. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


class OpenSection(Section):
    """A group of settings that takes any key, read as an attribute or as an item."""

    model_config = ConfigDict(extra="allow")

    @property
    def extra(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def keys(self) -> list[str]:
        return list(self.extra)

    def __getitem__(self, key: str) -> Any:
        return self.extra[key]


class Group(OpenSection):
    match: Names
    """Name patterns, or `vectors` for all of one dimension. The first group that matches takes a parameter; its
    other keys override the optimizer's."""


class Optimizer(OpenSection):
    name: str = "adamw"
    """`adamw`, another name in `torch.optim`, `muon`, or a class's import path. Other keys are its arguments."""
    lr: NonNegativeFloat | None = None
    """The peak learning rate; by default the class's own, 1e-3 for `adamw`."""
    groups: list[Group] = []
    """Parameters with arguments of their own."""

    @field_validator("name", mode="before")
    @classmethod
    def _import_path(cls, name: Any) -> Any:
        if isinstance(name, type):
            return f"{name.__module__}.{name.__qualname__}"
        return name.lower() if isinstance(name, str) and not re.search("[.:]", name) else name


class Schedule(Section):
    name: Literal["constant", "linear", "cosine", "one_cycle", "inverse_sqrt", "step", "range_test"] = "constant"
    """The shape after the warm-up: `constant`, `linear`, `cosine`, `one_cycle`, `inverse_sqrt` or `step`."""
    warmup: Annotated[
        NonNegativeFloat | Annotated[str, AfterValidator(_timeless)], Field(union_mode="left_to_right")
    ] = 0
    """Linear warm-up: steps, `"2 epochs"` or, below 1, a fraction of the run. `one_cycle` rises for 0.3 by default."""
    final: Annotated[float, Field(ge=0, le=1)] = 0
    """The fraction of the peak rate at which `linear`, `cosine` and `one_cycle` end; for the last, 0 means 4e-6."""
    start: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of the peak rate at which `one_cycle` starts; by default 0.04."""
    gamma: PositiveFloat | None = None
    """What `step` multiplies the rate by; by default 0.1."""
    every: Every | None = None
    """How often `step` does so: steps, or `"2 epochs"`."""
    at: Annotated[list[Every], BeforeValidator(comma_list)] | None = None
    """When else it does so, such as `["30 epochs", "60 epochs"]`."""

    @model_validator(mode="after")
    def _steps_down(self) -> "Schedule":
        if (self.name == "step") != bool(self.every or self.at) or (self.gamma and self.name != "step"):
            raise ValueError("the step schedule needs every or at, and only it takes those and gamma")
        return self

    @field_validator("name", mode="before")
    @classmethod
    def _spelling(cls, name: Any) -> Any:
        return re.sub("^onecycle$", "one_cycle", name.replace("-", "_")) if isinstance(name, str) else name

    @property
    def depends_on_length(self) -> bool:
        fraction = not isinstance(self.warmup, str) and 0 < self.warmup < 1
        return self.name not in ("constant", "inverse_sqrt", "step") or fraction


class Cudnn(Section):
    enabled: bool = True
    """Use cuDNN."""
    benchmark: bool = False
    """Let cuDNN time its algorithms. Two runs may then differ in their last bits."""
    deterministic: bool = True
    """Use only cuDNN's repeatable algorithms."""


class Rollback(Section):
    factor: Annotated[float, Field(gt=1)] = 10
    """A spike is a step whose loss is this many times the largest of the last 20."""
    skip: PositiveInt = 5
    """The batches to pass over, from the one that spiked."""
    retries: PositiveInt = 3
    """The rollbacks that a stage may take before it stops."""


class Ema(Section):
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.999
    """The share of the average that each step keeps."""
    warmup: bool = True
    """Limit the decay to `(1 + step) / (10 + step)`, so that the initial weights fade quickly."""
    modules: Names = []
    """Name patterns of the parts to average; by default the whole task."""
    evaluate: bool = False
    """Validate with this average, and write it as `model.safetensors`."""


class Keep(Section):
    last: PositiveInt = 3
    """The newest checkpoints to keep."""
    best: NonNegativeInt = 0
    """The best checkpoints by `metric` to keep as well."""
    metric: str = "val/loss"
    """The validation metric that ranks checkpoints."""
    mode: Mode = "auto"
    """Whether the best `metric` is the lowest or the highest; `auto` knows the usual names."""
    every: Every | None = None
    """Save a permanent checkpoint this often."""
    average: PositiveInt | None = None
    """How many of the best to average at the end; by default all that are kept."""
    final: Literal["auto", "last", "best", "average"] = "auto"
    """The weights that `model.safetensors` gets; `auto` takes whichever validates best."""

    @model_validator(mode="after")
    def _enough(self) -> "Keep":
        needed = self.average or {"best": 1, "average": 2}.get(self.final, 0)
        if needed > self.best:
            raise ValueError(f"this needs the best {needed} checkpoints, but keep.best is {self.best}; raise it")
        return self


class EarlyStopping(Section):
    patience: PositiveInt = 3
    """Finish after this many validations in a row without improvement."""
    metric: str | None = None
    """The metric to watch; by default `keep.metric`."""
    mode: Mode = "auto"
    """As `keep.mode`."""
    min_delta: NonNegativeFloat = 0
    """The least change that counts as an improvement."""


class Source(Section):
    path: Annotated[str, BeforeValidator(lambda path: str(path) if isinstance(path, Path) else path)]
    """A run folder, a checkpoint, a weights file or `hf://owner/repo/file`."""
    into: str = ""
    """The submodule to load into; by default the whole task."""
    prefix: str = ""
    """Take only the file's names that start with this, and drop it."""
    rename: dict[str, str] = {}
    """Prefixes of the file's names, and what each becomes."""
    exclude: Names = []
    """Name patterns to leave as they are."""
    allow_mismatch: bool = False
    """Leave weights of another shape as they are, instead of refusing."""


class Tracker(OpenSection):
    name: Literal["tensorboard", "wandb", "mlflow"]
    """Other keys go to the tracker's client."""
    code: bool = False
    """Send a snapshot of the source files that git tracks."""

    @model_serializer(mode="wrap", when_used="json")
    def _stored(self, serialize: Any) -> Any:
        return without_secrets(serialize(self))


class Settings(Section):
    """Everything about a run but its task and data. A recipe's subclass types `model` and `data`."""

    run_dir: Path | None = None
    """The run folder. Without one, `fit` starts a new folder and the command line derives it from the settings."""
    seed: int = 0
    """Fixes the order of examples, augmentation, dropout and, in `build`, the initial weights."""
    batch_size: PositiveInt = 32
    """Examples per optimizer step, over all devices."""
    batch_length: PositiveInt | None = None
    """A step also ends before the sum of its examples' `lengths` would pass this."""
    micro_batch: Auto | PositiveInt = "auto"
    """The most examples in one pass through the model; `auto` cuts only as memory requires."""
    steps: PositiveInt | None = None
    """The run's length in optimizer steps."""
    epochs: PositiveFloat | None = None
    """The run's length in passes over the data; 1 if neither is given."""
    optimizer: Annotated[Optimizer, _shorthand("name")] = Field(default_factory=Optimizer)
    """The optimizer, or just its name."""
    schedule: Annotated[Schedule, _shorthand("name")] = Field(default_factory=Schedule)
    """The learning-rate schedule, or just its name."""
    clip_norm: PositiveFloat | None = None
    """Scale each step's gradient down to at most this norm."""
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = "auto"
    """`bf16` and `fp16` are mixed precision; `auto` takes bf16 where the hardware has it and the work repays it."""
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    """Torch's precision for fp32 matrix products; by default `high` under `tf32`, else `highest`."""
    compile: Auto | bool = "auto"
    """Use `torch.compile`; `auto` does where the counted work repays it."""
    channels_last: Auto | bool = "auto"
    """Lay convolutions out channels-last."""
    cuda_graph: Auto | bool = "auto"
    """Capture the whole step in a CUDA graph; `auto` does for static tasks."""
    cudnn: Cudnn = Field(default_factory=Cudnn)
    """cuDNN's switches."""
    deterministic: bool = False
    """Allow only torch's repeatable kernels, which bit-exact resume on a GPU may need."""
    device: Annotated[str, BeforeValidator(str)] = "auto"
    """`cpu`, `cuda`, `cuda:1` or `mps`; `auto` takes the first of CUDA, MPS and the CPU."""
    devices: Auto | PositiveInt | list[NonNegativeInt] = 1
    """Ranks to start on this machine: a number, a list of GPUs, or `auto` for all GPUs."""
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
    """How several ranks share the work; `auto` shards only when the state would not fit."""
    recompute: bool | Names = False
    """Activation checkpointing, for the repeated blocks or for the modules that these patterns name."""
    workers: Auto | NonNegativeInt = "auto"
    """Loader processes for each rank."""
    log_every: Every = 50
    """How often to write training metrics: steps, or `"2 epochs"`."""
    eval_every: Every = "1 epoch"
    """How often to validate. The last step is always validated."""
    eval_batches: PositiveInt | None = None
    """Validate on this many batches of each set, the same ones each time."""
    save_every: Annotated[int | str, AfterValidator(_interval)] | None = None
    """How often to save: steps, `"2 epochs"` or `"10m"`. By default every 1 to 5 minutes, by the cost of a save."""
    time_limit: Annotated[float, BeforeValidator(seconds)] | None = None
    """Save and pause within this time: seconds, or `"50m"`."""
    max_skips: PositiveInt = 10
    """Stop after this many non-finite steps in a row."""
    rollback: Annotated[Rollback | None, _shorthand("factor")] = None
    """After a loss spike, go back to the last checkpoint and pass over those batches; `true` for the defaults."""
    ema: dict[str, Annotated[Ema, _shorthand("decay")]] = {}
    """Moving averages of the weights: a decay, one section, or several sections by name."""
    freeze: Names = []
    """Name patterns of the parts that must not change."""
    init_from: list[Annotated[Source, _shorthand("path")]] = []
    """Initial weights: one source or a list, applied in order."""
    resume_from: Path | None = None
    """A checkpoint or run folder to branch a new run from, with its optimizer and place in the data."""
    keep: Annotated[Keep, _shorthand("last")] = Field(default_factory=Keep)
    """Which checkpoints stay, or just how many of the newest."""
    early_stopping: Annotated[EarlyStopping | None, _shorthand("patience")] = None
    """Finish when validation stops improving; a number is the patience."""
    trackers: Annotated[list[Annotated[Tracker, _shorthand("name")]], BeforeValidator(_listed)] = []
    """Where else to send metrics: `tensorboard`, `wandb`, `mlflow`."""
    mirror: Annotated[str, BeforeValidator(str), PlainSerializer(without_credentials, when_used="json")] | None = None
    """An fsspec URL or a path that gets a copy of the run, and from which a blank machine resumes."""
    profile: bool = False
    """Write a PyTorch profiler trace of a few steps into the run folder."""
    quiet: bool = False
    """Print warnings only."""
    stages: list[dict[str, Any]] = []
    """Sets of overrides, run in order, each from the weights of the one before."""
    build: str | None = None
    """The import path of the function that makes the job from these settings."""
    predict: str | None = None
    """The import path of the function behind `treadle predict`."""
    exporters: dict[str, str] = {}
    """For `treadle export --format NAME`: import paths of functions of `(run, output, which)`, by name."""
    vars: dict[str, Any] = {}
    """Values of your own for a YAML file to interpolate, as in `${vars.root}`."""
    model: Any = Field(default_factory=OpenSection)
    """Whatever `build` needs to make the model."""
    data: Any = Field(default_factory=OpenSection)
    """Whatever `build` needs to make the data."""

    @field_validator("model", "data", mode="after")
    @classmethod
    def _open(cls, value: Any) -> Any:
        return OpenSection(**value) if isinstance(value, dict) else value

    @field_validator("mirror", mode="wrap")
    @classmethod
    def _optional_mirror(cls, value: Any, validate: Any) -> Any:
        return validate(value) if value else None

    @field_validator("devices", mode="before")
    @classmethod
    def _device_list(cls, value: Any) -> Any:
        value = _listed(value) if isinstance(value, str) and "," in value else value
        if isinstance(value, (list, tuple)) and not 0 < len(value) == len(set(value)):
            raise ValueError("list each GPU once")
        return value

    @field_validator("ema", mode="before")
    @classmethod
    def _named_averages(cls, value: Any) -> Any:
        if not value:
            return {}
        if not isinstance(value, dict):
            return {"ema": value}
        own = {key: item for key, item in value.items() if key in Ema.model_fields}
        if not own:
            return value
        # A stage may set the keys of the one average that an earlier pass has already named.
        return {"ema": value["ema"] | own} if value.keys() == {"ema", *own} else {"ema": value}

    @field_validator("init_from", mode="before")
    @classmethod
    def _sources(cls, value: Any) -> Any:
        return value if isinstance(value, (list, tuple)) else [] if value is None else [value]

    @model_validator(mode="after")
    def _consistent(self) -> "Settings":
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give either steps or epochs, not both")
        if sum(average.evaluate for average in self.ema.values()) > 1:
            raise ValueError("only one average in ema may set evaluate")
        return self
