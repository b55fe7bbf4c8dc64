"""Per-launch options. They are not part of the job, and may change between launches of one run."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from bertjob.config.paths import require_local_path, to_absolute_path, to_directory_name
from bertjob.errors import build_input_error, format_value

SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
SLURM_DURATION_PATTERN = re.compile(r"^(?:(\d+)-)?(\d+):(\d\d):(\d\d)$")  # [days-]hours:minutes:seconds


def _parse_duration(value: Any) -> Any:
    """Convert a string `value` such as `90`, `45m`, `3h50m` or `3:50:00` to seconds. Return other types unchanged."""
    if not isinstance(value, str):
        return value
    text = SLURM_DURATION_PATTERN.sub(lambda match: "{}d{}h{}m{}s".format(*match.groups(default="0")), value)
    if not re.fullmatch(r"(\d+(\.\d+)?[dhms])*(\d+(\.\d+)?)?", text):
        raise ValueError("expected seconds, or a duration such as 45m, 3h50m or 3:50:00")
    components = re.findall(r"([\d.]+)([dhms]?)", text)
    return sum(float(amount) * SECONDS_PER_UNIT[unit or "s"] for amount, unit in components)


Seconds = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(_parse_duration)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda level: str(level).lower())]


class LaunchOptions(BaseModel):
    """The options of `bertjob pretrain`. The field names are public: they are the keywords of `bertjob.pretrain`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    output_dir: Path | None = None
    cache_dir: Path | None = None
    log_level: LogLevel = "info"
    stop_at_step: PositiveInt | None = None
    time_limit: Seconds | None = None
    restart: bool = False
    from_checkpoint: Path | None = None
    deterministic: bool = False
    dry_run: bool = False
    batch_per_rank: PositiveInt | None = None
    stop_after_shards: PositiveInt | None = None

    device: Literal["auto", "cpu", "cuda"] = "auto"
    devices: Annotated[int, Field(ge=1, le=256)] | None = None
    rank: int | None = None
    world_size: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    init_method: str | None = None
    timeout: Seconds = 600
    join_timeout: Seconds | None = None

    def get_run_directory(self, job_name: str) -> Path:
        """Return the absolute `output_dir`, which defaults to a directory in `runs` named after `job_name`."""
        return Path(to_absolute_path(self.output_dir or Path("runs", to_directory_name(job_name))))

    def get_cache_directory(self, job_name: str) -> Path:
        """Return the absolute `cache_dir`, which defaults to `prepared` next to the run directory of `job_name`."""
        return Path(to_absolute_path(self.cache_dir or self.get_run_directory(job_name).parent / "prepared"))


def build_options(**values: Any) -> LaunchOptions:
    """Return `LaunchOptions` from `values`, where `None` selects the default. Raise `InputError` if any is invalid."""
    for name in ("output_dir", "cache_dir", "from_checkpoint"):
        require_local_path(values.get(name) or "")
    try:
        return LaunchOptions(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as validation_error:
        messages = []
        for error in validation_error.errors():
            option_name = str(error["loc"][0]).replace("_", "-")
            messages.append(f"--{option_name}: {error['msg']} (got {format_value(error['input'])})")
        raise build_input_error("Invalid options:", messages) from None
