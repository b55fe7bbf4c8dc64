"""Sets and lists the NCCL and gloo environment variables. No other module sets any."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bertjob.distributed.launchers import Environment
from bertjob.distributed.topology import VIRTUAL_INTERFACE_PREFIXES, list_interfaces

LOGGED_VARIABLE_PATTERN = re.compile(r"(TORCH_)?(NCCL|GLOO|FR)_\w+")
SECRET_VARIABLE_PATTERN = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|API_?KEY|_PSK")


@contextmanager
def set_nccl_and_gloo_variables(
    is_single_node: bool, route_interface: str | None, logs_directory: Path
) -> Iterator[None]:
    """Set the NCCL and gloo environment variables within the block, except those that the user or `nccl.conf` set.

    `route_interface` reaches the other ranks, and NCCL's flight recorder dumps its traces in `logs_directory`.
    """
    configured = read_nccl_config_files(os.environ) | dict(os.environ)
    interface_names = list(list_interfaces())
    defaults = compute_nccl_and_gloo_defaults(
        is_single_node, route_interface, interface_names, logs_directory, configured
    )
    os.environ.update(defaults)
    try:
        yield
    finally:
        for variable in defaults:  # a later run in this process would treat them as the user's settings
            del os.environ[variable]


def compute_nccl_and_gloo_defaults(
    is_single_node: bool,
    route_interface: str | None,
    interface_names: list[str],
    logs_directory: Path,
    configured: Environment,
) -> dict[str, str]:
    """Return the variables for `set_nccl_and_gloo_variables` to set, omitting those in `configured`.

    None of them tunes NCCL or disables a transport.
    """
    defaults = {"NCCL_DEBUG": "WARN"}
    if route_interface:
        defaults["GLOO_SOCKET_IFNAME"] = route_interface
    # NCCL prefers ib* interfaces only while NCCL_SOCKET_IFNAME is unset.
    has_infiniband = any(interface.startswith("ib") for interface in interface_names)
    is_route_virtual = (route_interface or "").startswith(VIRTUAL_INTERFACE_PREFIXES)
    if is_single_node:
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
    elif not has_infiniband and not is_route_virtual:
        defaults["NCCL_SOCKET_IFNAME"] = "^" + ",".join(VIRTUAL_INTERFACE_PREFIXES)
    if "TORCH_NCCL_DEBUG_INFO_TEMP_FILE" not in configured:  # torch's other name for the same setting
        defaults["TORCH_FR_DUMP_TEMP_FILE"] = str(logs_directory / "nccl-trace-rank-")
    return {variable: value for variable, value in defaults.items() if variable not in configured}


def read_nccl_config_files(environment: Environment) -> dict[str, str]:
    """Return the settings in `/etc/nccl.conf` and in `~/.nccl.conf`, or the `NCCL_CONF_FILE` of `environment`."""
    paths = [Path("/etc/nccl.conf"), Path(environment.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf")]
    contents = [path.read_text(errors="replace") for path in paths if path.is_file()]
    return dict(re.findall(r"^\s*(\w+)\s*=\s*(.*?)\s*$", "\n".join(contents), re.MULTILINE))


def list_nccl_and_gloo_variables(environment: Environment) -> list[str]:
    """Return a `NAME=value` line for each NCCL or gloo setting in `environment` or `nccl.conf`, with secrets masked."""
    settings = read_nccl_config_files(environment) | dict(environment)
    variables = sorted(filter(LOGGED_VARIABLE_PATTERN.fullmatch, settings))
    return [f"{name}={'***' if SECRET_VARIABLE_PATTERN.search(name) else settings[name]}" for name in variables]
