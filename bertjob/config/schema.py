"""The keys of a job file. The docstrings here generate docs/reference.md and the JSON Schema."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, WithJsonSchema
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from bertjob.config.ignored_keys import IGNORED_KEY_PATTERN, NEUTRAL_VALUES, remove_ignored_keys
from bertjob.redaction import redact_content

DISTRIBUTIONS = ("choice", "uniform", "log_uniform")
INTERNAL_FIELDS = {"sampled_keys"}  # the fields of `JobConfig` that a job file cannot set
MAX_BATCH_SIZE = 1 << 20

Probability = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
NonEmptyString = Annotated[str, Field(min_length=1)]
SequenceLength = Annotated[int, Field(ge=8, le=8192)]
MaskProbability = Annotated[float, Field(gt=0, lt=1)]
BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)]
Dimension = Annotated[int, Field(gt=0, le=10**12)]
AutoOrBool = Annotated[Literal["auto", True, False], WithJsonSchema({"enum": ["auto", True, False]})]
MaskingStrategy = Literal["token", "whole_word", "span"]
Schedule = Literal["linear", "cosine", "exponential", "hold"]
RawTextFormat = Literal["text", "wikiextractor", "conll", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]
PretokenizedFormat = Literal["azureml", "tfrecord", "hdf5", "lddl"]


class ConfigSection(BaseModel):
    """Base class of the job's sections: immutable, strictly typed, and without unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class SourceConfig(ConfigSection):
    """The location and format of a text source."""

    path: NonEmptyString | None = None
    """A file, a directory (read recursively, skipping hidden files) or a glob."""
    hub: NonEmptyString | None = None
    """The name of a Hugging Face dataset, instead of `path`. Requires the `datasets` extra."""
    subset: NonEmptyString | None = None
    """The configuration name of the `hub` dataset."""
    split: NonEmptyString | None = None
    """The split of a `hub` dataset or `save_to_disk` directory. Default: `train`, or `validation` for validation."""
    format: Literal["auto", RawTextFormat, PretokenizedFormat] = "auto"
    """The file format. `auto` detects it from each file's first bytes and name."""
    layout: Literal["auto", "blank_lines", "line", "file", "wikitext"] = "auto"
    """The document boundary: a blank line or row, every line or row, the end of the file, or a WikiText title."""
    column: NonEmptyString | Annotated[int, Field(ge=0)] | None = None
    """The column or key of the text, or its zero-based index in a table without a header. Default: `text`."""
    quoting: Literal["auto", "csv", "none"] = "auto"
    """Whether quotes in a CSV or TSV file enclose fields (`csv`) or are text (`none`). `auto` detects it."""
    encoding: NonEmptyString | None = None
    """The text encoding, such as `cp1252`, of files that are not UTF-8 and have no byte-order mark."""
    language: NonEmptyString = "en"
    """The language for sentence splitting. Chinese and Japanese full stops end a sentence in every language."""


class DatasetConfig(SourceConfig):
    """One source of training text. A string is shorthand for `{"path": ...}`."""

    weight: PositiveFloat | None = None
    """The sampling weight, relative to the other datasets. If none has one, they are sampled in proportion to size."""


def _expand_path_shorthand(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


PathOrDataset = Annotated[
    DatasetConfig, BeforeValidator(_expand_path_shorthand, json_schema_input_type=NonEmptyString | DatasetConfig)
]


class ValidationConfig(SourceConfig):
    """The validation text. Without `path` or `hub`, about 2% of each training dataset is held out."""

    examples: PositiveInt | None = None
    """The maximum number of validation examples. Default: enough for 65,536 tokens."""


class DataConfig(ConfigSection):
    """The training datasets, and how examples are sampled from them."""

    datasets: Annotated[dict[str, PathOrDataset], Field(min_length=1)]
    """The training datasets, keyed by arbitrary names."""
    max_seq_length: SequenceLength = 128
    """The maximum number of tokens per example, including special tokens. Validation uses it in every phase."""
    masked_lm_prob: MaskProbability = 0.15
    """The fraction of tokens that are selected for prediction. Validation always uses 0.15."""
    masking: MaskingStrategy = "token"
    """The unit of masking. Validation always uses `token`."""
    max_predictions_per_seq: PositiveInt | None = None
    """The maximum number of predicted tokens per training example."""
    next_sentence: bool = True
    """Use next sentence prediction (NSP). If false, examples are full-length text with `[SEP]` between documents."""
    deduplicate: Literal["none", "exact", "near"] = "none"
    """Drop training documents that repeat an earlier one, in any dataset: identical ones, or near-duplicates too."""
    max_unknown_rate: Fraction = 0.02
    """The maximum fraction of a dataset's characters that are unknown to the tokenizer. 1 accepts any loss of text."""


class ModelConfig(ConfigSection):
    """Fields of transformers' `BertConfig`, with its defaults, or with the pretrained model's under `use_pretrain`."""

    hidden_size: Dimension = 768
    """The dimension of the hidden states."""
    num_hidden_layers: Annotated[int, Field(gt=0, le=4096)] = 12
    """The number of encoder layers."""
    num_attention_heads: Dimension = 12
    """The number of attention heads per layer. It must divide `hidden_size`."""
    intermediate_size: Dimension = 3072
    """The inner dimension of the feed-forward layers."""
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"] = "gelu"
    """The activation function. `gelu` is the exact GELU, not the tanh approximation."""
    hidden_dropout_prob: Probability = 0.1
    """The dropout probability for the embeddings and each sublayer's output."""
    attention_probs_dropout_prob: Probability = 0.1
    """The dropout probability for the attention probabilities."""
    max_position_embeddings: Dimension = 512
    """The maximum sequence length that the model supports."""
    type_vocab_size: Dimension = 2
    """The number of token types (segments)."""
    initializer_range: PositiveFloat = 0.02
    """The standard deviation for initializing weight matrices."""
    layer_norm_eps: PositiveFloat = 1e-12
    """The epsilon of the layer norms."""
    vocab_size: PositiveInt | None = None
    """Read from the tokenizer. If set, it must match."""
    pad_token_id: Annotated[int, Field(ge=0)] | None = None
    """Read from the tokenizer. If set, it must match."""
    classifier_dropout: Probability | None = None
    """Written to the exported model's config, for fine-tuning."""
    use_cache: bool = True
    """Written to the exported model's config."""
    model_type: Literal["bert"] = "bert"
    """Only the default is supported."""
    position_embedding_type: Literal["absolute"] = "absolute"
    """Only the default is supported."""
    tie_word_embeddings: Literal[True] = True
    """Only the default is supported."""
    is_decoder: Literal[False] = False
    """Only the default is supported."""
    add_cross_attention: Literal[False] = False
    """Only the default is supported."""
    vocab_size_or_config_json_file: int | None = None
    """Accepted for compatibility with AzureML-BERT, and ignored, as it is there."""


class TrainingConfig(ConfigSection):
    """Optimization settings, and the intervals for logging, validation and checkpoints."""

    total_training_steps: Annotated[int, Field(gt=0, le=10**18)]
    """The number of optimizer steps, over all phases."""
    learning_rate: PositiveFloat
    """The peak learning rate. The `fast` recipe has a default."""
    global_batch_size: BatchSize = 256
    """The number of examples per optimizer step, over all ranks. It need not be divisible by the world size."""
    micro_batch_size: BatchSize | None = None
    """The maximum number of examples per forward pass, which only limits memory use. Default: tuned to the device."""
    optimizer: Literal["adamw", "lamb"] = "adamw"
    """The optimizer. `lamb` is intended for global batches of many thousands of examples."""
    betas: Annotated[list[Probability], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The decay coefficients of the optimizer's first and second moment estimates."""
    epsilon: PositiveFloat = 1e-6
    """The term added to the square root of the second moment estimate."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """Decoupled weight decay, applied to all parameters except biases and layer norms."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this global norm. `null` disables clipping."""
    schedule: Schedule = "linear"
    """The learning rate schedule after warmup. If `decay_rate` is set, the default is `exponential`."""
    warmup_proportion: Fraction = 0.1
    """The fraction of the steps over which the learning rate increases linearly from 0."""
    decay_proportion: Fraction = 0.2
    """`hold` keeps the peak learning rate, then decays it linearly to 0 over this final fraction of the steps."""
    decay_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """`exponential` decays the learning rate continuously, by this factor per `decay_step` steps."""
    decay_step: PositiveInt | None = None
    """See `decay_rate`."""
    initialization: Literal["normal", "informed"] = "normal"
    """`informed` initializes heads to attend to neighbors, and embeddings and output biases from token counts."""
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 42
    """The seed for parameter initialization, example sampling and dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of matmuls; parameters stay in fp32. `auto` selects the device's fastest safe dtype."""
    loss_scale: PositiveFloat | None = None
    """A static loss scale for fp16. Default: dynamic loss scaling."""
    compile: AutoOrBool = "auto"
    """Use `torch.compile`. `auto` does so if the job is long enough to amortize the compilation time."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """GPU kernels: the fastest that pass a check (`auto`), all Triton kernels that pass, or only torch's."""
    cuda_graphs: AutoOrBool = "auto"
    """Replay entire micro-batches as CUDA graphs. `auto` does so if they pass a correctness check and are faster."""
    gradient_reduction: Literal["fp32", "bf16"] = "fp32"
    """The dtype of the gradient all-reduce. `bf16` halves the traffic, and rounds each sum to 8 significant bits."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, for much less memory and a third more compute."""
    log_steps: PositiveInt = 10
    """The interval between training metrics records, in steps."""
    validation_steps: PositiveInt = 1000
    """The interval between validations, in steps."""
    checkpoint_steps: PositiveInt = 1000
    """The interval between checkpoints, in steps."""
    checkpoint_minutes: PositiveFloat = 5.0
    """A checkpoint is also written when this many minutes have elapsed since the previous one."""
    keep_checkpoints: PositiveInt = 3
    """The number of latest checkpoints to keep, in addition to the one with the lowest validation loss."""
    num_epochs: int | None = None
    """Accepted for compatibility with AzureML-BERT, and ignored: `total_training_steps` sets the length of a run."""
    num_workers: int | None = None
    """Accepted for compatibility with AzureML-BERT, and ignored: one thread samples faster than a GPU trains."""


class PhaseConfig(ConfigSection):
    """A consecutive range of steps. It inherits every key that it does not set from `data` and `training`."""

    share: Annotated[float, Field(gt=0, le=1)]
    """The phase's fraction of `total_training_steps`. The fractions must sum to 1."""
    max_seq_length: SequenceLength | None = None
    """Overrides `data.max_seq_length`."""
    masked_lm_prob: MaskProbability | None = None
    """Overrides `data.masked_lm_prob`."""
    masking: MaskingStrategy | None = None
    """Overrides `data.masking`."""
    max_predictions_per_seq: PositiveInt | None = None
    """Overrides `data.max_predictions_per_seq`."""
    global_batch_size: BatchSize | None = None
    """Overrides `training.global_batch_size`."""
    micro_batch_size: BatchSize | None = None
    """Overrides `training.micro_batch_size`."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate, which the schedule scales during this phase."""
    warmup_proportion: Fraction | None = None
    """If set, the learning rate schedule restarts at this phase. Otherwise the previous phase's schedule continues."""


class TrackingConfig(ConfigSection):
    """MLflow tracking, from rank 0. Requires the `mlflow` extra."""

    mlflow: bool = False
    """Send settings and metrics to `$MLFLOW_TRACKING_URI`."""
    experiment: NonEmptyString | None = None
    """The experiment name. Default: from MLflow's environment variables, otherwise its default experiment."""


class JobConfig(ConfigSection):
    """A BERT pretraining job."""

    json_schema: str | None = Field(None, alias="$schema", exclude=True)
    """The location of the JSON Schema that `bertjob schema` prints, for editors."""
    name: NonEmptyString
    """The name of the run, and of its default run directory."""
    bert_token_file: NonEmptyString
    """The tokenizer: a hub name, a directory or a `vocab.txt`."""
    do_lower_case: bool | None = None
    """Whether to lowercase the text. By default the tokenizer's files decide, or else its vocabulary."""
    strip_accents: bool | None = None
    """Whether to remove accents and other combining marks from the text. By default, as for `do_lower_case`."""
    bert_model_file: NonEmptyString | None = None
    """The pretrained model that `use_pretrain` loads: a hub name or a directory."""
    use_pretrain: bool = False
    """Load the architecture and parameters of `bert_model_file`, including its pretraining heads."""
    recipe: Literal["2018", "fast"] = "2018"
    """The set of defaults: BERT's published recipe, or one that reaches a lower loss with fewer tokens."""
    bert_model_config: Annotated[ModelConfig, BeforeValidator(remove_ignored_keys)] = ModelConfig()
    data: DataConfig
    validation: ValidationConfig = ValidationConfig()
    training: TrainingConfig
    phases: Annotated[list[PhaseConfig], Field(max_length=1000)] = []
    tracking: TrackingConfig = TrackingConfig()
    sampled_keys: SkipJsonSchema[list[str]] = Field([], exclude=True)
    """The dotted keys whose values `--trial` sampled."""

    def to_dict(self) -> dict[str, Any]:
        """Return the content of an equivalent job file, with all defaults explicit and secrets redacted."""
        content = self.model_dump()
        content["bert_model_config"] = self.bert_model_config.model_dump(exclude_unset=self.use_pretrain)
        content["phases"] = [phase.model_dump(exclude_none=True) for phase in self.phases]
        return redact_content(content)


def list_job_file_fields(section: type[ConfigSection]) -> dict[str, FieldInfo]:
    """Return the fields of `section` that a job file can set, by key."""
    return {field.alias or name: field for name, field in section.model_fields.items() if name not in INTERNAL_FIELDS}


def iterate_sections(
    section: type[ConfigSection] = JobConfig, prefix: str = ""
) -> Iterator[tuple[str, type[ConfigSection]]]:
    """Yield `prefix` and `section`, then the dotted key prefix and the class of each nested section.

    In a prefix, `NAME` represents a dataset name and `N` a list index.
    """
    yield prefix, section
    for name, field in section.model_fields.items():
        if name == "datasets":
            yield f"{prefix}{name}.NAME.", DatasetConfig
        candidates = [(field.annotation, f"{prefix}{name}.")]
        candidates += [(element_type, f"{prefix}{name}.N.") for element_type in get_args(field.annotation)]
        for annotation, nested_prefix in candidates:
            if isinstance(annotation, type) and issubclass(annotation, ConfigSection):
                yield from iterate_sections(annotation, nested_prefix)


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of job files, for editors.

    Unlike `JobConfig`, it accepts distributions as values, and does not require `learning_rate` with the fast recipe.
    """
    schema: dict[str, Any] = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | JobConfig.model_json_schema()
    definitions = schema["$defs"]
    definitions["TrainingConfig"]["required"].remove("learning_rate")
    schema["if"] = {"properties": {"recipe": {"const": "fast"}}, "required": ["recipe"]}
    schema["else"] = {"properties": {"training": {"required": ["learning_rate"]}}}
    for section in ("ModelConfig", "DataConfig", "TrainingConfig", "PhaseConfig"):
        properties = definitions[section]["properties"]
        for key, value_schema in properties.items():
            properties[key] = {
                "anyOf": [value_schema, {"$ref": "#/$defs/Distribution"}],
                "description": value_schema["description"],
            }
    definitions["ModelConfig"]["patternProperties"] = {IGNORED_KEY_PATTERN.pattern: {}} | {
        f"^{key}$": {"enum": [value, None]} for key, value in NEUTRAL_VALUES.items()
    }
    definitions["Distribution"] = {
        "type": "object",
        "properties": {distribution: {"type": "array"} for distribution in DISTRIBUTIONS},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }
    return schema
