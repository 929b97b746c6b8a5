"""All settings of `quorank train`, and how files and flags become them. Imports no torch."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from ..data.errors import QuorankError, suggestion
from ..data.settings import Bytes, DataSettings, Section, read_yaml
from ..modules.settings import AdapterShape, EmbeddingSettings, ModelSettings, TableModelSettings, TableSettings

Stage = Literal["base", "adapter"]
Watch = Callable[[Stage, float, Mapping[str, float]], bool]
M = TypeVar("M", bound=BaseModel)


class StageSettings(Section):
    """These settings say how one stage trains."""

    batch_size: Literal["auto"] | PositiveInt = "auto"
    """Requests in a step, over all ranks. auto grows with the data, and up to eightfold with the ranks."""
    learning_rate: Literal["auto"] | PositiveFloat = "auto"
    """Of AdamW, for the dense layers. auto follows the kind of data and the batch."""
    table_learning_rate: Literal["auto"] | PositiveFloat = "auto"
    """Of row-wise Adagrad, for the tables. auto follows them too."""
    warmup_steps: Literal["auto"] | NonNegativeInt = "auto"
    """Steps in which the rates rise from 0. auto has some only where a large batch has raised the auto rate."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Of AdamW, for the dense layers."""
    max_epochs: NonNegativeInt = 100
    """Early stopping usually ends the stage sooner."""
    max_steps: PositiveInt | None = None
    """A limit in steps, for a log that gets less than one pass."""
    validate_every_steps: PositiveInt | None = None
    """By default each epoch, or every 10,000 steps if that is sooner."""
    patience: PositiveInt = 3
    """Validations in a row without progress that end the stage."""
    min_gain: float = Field(default=2e-4, ge=0)
    """The rise in the first validation metric that counts as progress."""
    decay: float = Field(default=0.5, gt=0, le=1)
    """Multiplies the learning rates after a validation without progress."""
    running_mean: bool = False
    """Validate and keep a running mean of the dense weights, in which the noise of single steps cancels."""
    table_mean: bool = False
    """The same for the tables, which takes a second copy of them. It is on by default with shared negatives."""
    average: Literal["none", "weights", "snapshots"] = "none"
    """Cycle the learning rates between validations, and end with the best snapshots' mean weights or mean score."""
    snapshots: PositiveInt = Field(default=4, le=32)
    """How many of them."""


class BaseSettings(StageSettings):
    """These are the settings `base.*`, of the stage that trains the base model."""

    max_epochs: NonNegativeInt = 100
    """Early stopping usually ends the stage sooner. 0, with --init, keeps the earlier base as it is."""
    train_on: Literal["auto", "events", "requests"] = "auto"
    """auto is the logged requests if the data has any, and otherwise events among sampled negatives."""


class AdapterSettings(StageSettings, AdapterShape):
    """These are the settings `adapter.*`, of the adapter's shape and training."""

    schedule: Literal["frozen", "finetune", "joint"] = "frozen"
    """frozen trains only the adapter, finetune also the base, and joint trains both from scratch in one stage."""
    max_epochs: NonNegativeInt = 100
    """0 skips stage 2."""
    targets_per_user: PositiveInt = 8
    """An epoch over a trained base takes a fresh sample of this many events a user, recent ones more often."""


class UpdateSettings(Section):
    """These settings say how `--init` trains on data that was appended to."""

    replay: float = Field(default=0.5, ge=0, allow_inf_nan=False)
    """An epoch takes every new target, and for each of them so many old ones, drawn afresh."""
    rate: float = Field(default=0.5, gt=0, allow_inf_nan=False)
    """Multiplies the dense layers' learning rates. The tables' steps have shrunk by themselves, but for new ids."""


class ValidationSettings(Section):
    """These settings say how a run validates during training."""

    max_requests: PositiveInt = 100_000
    """Validation during training reads a fixed random sample of at most this many."""


class CheckpointSettings(Section):
    """These settings say when checkpoints are written, and how many are kept."""

    every_steps: PositiveInt | None = None
    """Besides those by time, at each new best, and at a stop."""
    every_minutes: PositiveFloat = 10
    """Save when this long has passed since the last checkpoint."""
    keep: PositiveInt = 2
    """Latest checkpoints kept, besides each stage's best."""


class TrainerSettings(Section):
    """These settings say on which hardware, and how, the training loop runs."""

    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """auto is cuda where there is a GPU."""
    precision: Literal["32", "bf16"] = "32"
    """bf16 runs the dense layers in bfloat16. Tables and evaluation stay in float32."""
    compile: Literal["auto"] | bool = "auto"
    """Run a step's dense part through torch.compile at fixed shapes, with CUDA graphs on a GPU. auto is on a GPU."""
    threads: PositiveInt | None = None
    """CPU threads of each rank. By default the ranks share the cores that they may use, within OMP_NUM_THREADS."""
    poll_steps: PositiveInt = 10
    """Steps between the checks for signals, a NaN and the checkpoint timer."""
    log_steps: PositiveInt = 50
    """Steps between logged losses and speeds."""
    timeout_minutes: PositiveFloat = 30
    """How long a rank waits for a silent one before it fails."""

    @field_validator("precision", mode="before")
    @classmethod
    def _safe_precision(cls, value: object) -> str:
        name = str(value).removesuffix("-mixed").removesuffix("-true")
        if name in ("16", "fp16"):
            raise ValueError("fused tables would be updated with float16's scaled gradients; use bf16")
        return name

    def compiles(self, device_type: str) -> bool:
        """Tell whether the dense part of a step is compiled on a kind of device, such as "cuda"."""
        return device_type == "cuda" if self.compile == "auto" else self.compile


class WandbSettings(Section):
    """These settings say how a run reports to Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """auto follows WANDB_MODE, or else is online when logged in and offline otherwise."""
    project: str | None = None
    """By default WANDB_PROJECT, or quorank."""
    entity: str | None = None
    """By default your account's."""
    name: str | None = None
    """By default the run folder's name."""
    group: str | None = None
    """Groups runs in W&B."""


class Settings(Section):
    """These are all the settings of a run, section by section."""

    seed: int = 0
    """Decides the initial weights, the data order, the negatives and dropout."""
    data: DataSettings = DataSettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    model: ModelSettings = ModelSettings()
    table: TableModelSettings = TableModelSettings()
    base: BaseSettings = BaseSettings()
    adapter: AdapterSettings = AdapterSettings()
    update: UpdateSettings = UpdateSettings()
    validation: ValidationSettings = ValidationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    trainer: TrainerSettings = TrainerSettings()
    wandb: WandbSettings = WandbSettings()

    def of(self, stage: Stage) -> StageSettings:
        """Return the settings of one stage."""
        return self.base if stage == "base" else self.adapter

    def targets_per_user(self, stage: Stage) -> int | None:
        """Return how many targets an epoch of a stage samples for each user, or None if it takes every event."""
        return self.adapter.targets_per_user if stage == "adapter" and self.adapter.schedule != "joint" else None

    def trains_tables(self, stage: Stage) -> bool:
        """Tell whether a stage changes the embedding tables."""
        return self.base.max_epochs > 0 if stage == "base" else self.adapter.schedule != "frozen"

    @property
    def stages(self) -> list[Stage]:
        """List the stages that these settings train, in order."""
        if self.adapter.max_epochs == 0:
            return ["base"]
        return ["adapter"] if self.adapter.schedule == "joint" else ["base", "adapter"]


OPERATIONAL = ("checkpoint.", "wandb.", "data.workers", "trainer.")
"""Settings that may change when a run or a study is resumed."""


class Cluster(Section):
    """This describes the cluster that `quorank plan` plans for."""

    devices: PositiveInt = 1
    """GPUs of each node."""
    nodes: PositiveInt = 1
    """Nodes of the job."""
    gpu_memory: Bytes = Field(default="80GB", validate_default=True)  # pyright: ignore[reportAssignmentType]
    """Of each GPU."""
    host_memory: Bytes | None = None
    """Of each node."""
    items: PositiveInt | None = Field(default=None, lt=2**31 - 1)
    """Plan for this many item ids, in place of the data's."""
    frequent_share: float = Field(default=0.05, ge=0, le=1)
    """Of those, the share with enough events for a row of their own."""

    @property
    def ranks(self) -> int:
        """Count the devices of all nodes."""
        return self.devices * self.nodes


_BYPASSED = {
    "accumulate_grad_batches": "a fused table updates in every backward pass; raise base.batch_size instead",
    "gradient_clip_val": "a fused table updates before its gradient could be clipped; Adagrad bounds each step instead",
}


def describe(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yield every setting's dotted name, default and help."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from describe(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field.get_default(call_default_factory=True), field.description or ""


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings into one, with dotted names."""
    flat = {}
    for name, value in nested.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def values_of(settings: Settings, only_given: bool = False) -> dict[str, Any]:
    """Return the values of settings by dotted name, as `settings_from` takes them."""
    return flatten(settings.model_dump(mode="json", exclude_unset=only_given))


def checked(model: type[M], values: Mapping[str, Any], flags: bool = False) -> M:
    """Validate, and turn the first complaint into one line. `flags` spells names as `--like-this`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        path = [str(part) for part in problems[0]["loc"] if "[" not in str(part) and "-" not in str(part)]
        name = "--" + path[0].replace("_", "-") if flags and path else ".".join(path)
        reason = problems[0]["msg"].removeprefix("Value error, ")
        if (
            len(problems) > 1
            and problems[1]["loc"][:-1] == problems[0]["loc"][:-1]
            and "[" in str(problems[0]["loc"][-1])
        ):
            reason += ", or" + problems[1]["msg"].removeprefix("Input should be")
        given = "" if isinstance(problems[0]["input"], Mapping) else f" is {problems[0]['input']!r}"
        raise QuorankError(f"{name}{given}: {reason}") from error


def settings_from(values: Mapping[str, Any]) -> Settings:
    """Build settings from nested or dotted names. Values may be text, as on a command line."""
    known = [name for name, _, _ in describe(Settings)]
    nested: dict[str, Any] = {}
    for name, value in flatten(values).items():
        *sections, key = name.split(".")
        per_table = len(sections) == 3 and sections[:2] == ["embedding", "tables"] and key in TableSettings.model_fields
        if key in _BYPASSED:
            raise QuorankError(f"{name} is refused: {_BYPASSED[key]}")
        if name not in known and not per_table:
            same_key = [option for option in known if option.endswith(f".{key}")]
            raise QuorankError(f"there is no setting {name}{suggestion(name, same_key) or suggestion(name, known)}")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[key] = None if value == "null" else value
    return checked(Settings, nested)


def load_settings(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Read a YAML file, then apply `overrides` such as {"model.encoder": "sasrec"}."""
    return settings_from(flatten(read_yaml(Path(config)) if config else {}) | flatten(overrides or {}))
