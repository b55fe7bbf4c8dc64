"""The NCCL and gloo variables that bertjob sets and logs."""

import os
from pathlib import Path
from unittest import mock

import pytest

from bertjob.distributed.nccl_environment import (
    compute_nccl_and_gloo_defaults,
    list_nccl_and_gloo_variables,
    read_nccl_config_files,
    set_nccl_and_gloo_variables,
)


@pytest.mark.parametrize(
    ("is_single_node", "route_interface", "interface_names", "expected_nccl_ifname"),
    [
        (True, "lo", ["lo", "eth0", "ib0"], "lo"),
        (False, "eth1", ["lo", "eth0", "eth1", "docker0"], "^lo,docker,veth,virbr"),
        (False, "eth0", ["lo", "eth0", "ib0"], None),
        (False, "veth0", ["lo", "veth0"], None),
    ],
)
def test_nccl_and_gloo_defaults_follow_the_interfaces(
    is_single_node, route_interface, interface_names, expected_nccl_ifname
):
    defaults = compute_nccl_and_gloo_defaults(is_single_node, route_interface, interface_names, Path("/run/logs"), {})
    assert defaults.pop("NCCL_SOCKET_IFNAME", None) == expected_nccl_ifname
    assert defaults == {
        "GLOO_SOCKET_IFNAME": route_interface,
        "NCCL_DEBUG": "WARN",
        "TORCH_FR_DUMP_TEMP_FILE": "/run/logs/nccl-trace-rank-",
    }


def test_environment_and_nccl_conf_override_the_defaults():
    Path("nccl.conf").write_text("# site settings\nNCCL_SOCKET_IFNAME = bond0\nNCCL_PLUGIN_TOKEN=hunter2\n")
    environment = {
        "NCCL_CONF_FILE": "nccl.conf",
        "NCCL_DEBUG": "INFO",
        "GLOO_SOCKET_IFNAME": "x",
        "HF_TOKEN": "hunter2",
    }
    configured = read_nccl_config_files(environment) | environment
    defaults = compute_nccl_and_gloo_defaults(True, "lo", ["lo"], Path(), configured)
    assert defaults.keys() == {"TORCH_FR_DUMP_TEMP_FILE"}
    logged_variables = list_nccl_and_gloo_variables(environment)
    assert "NCCL_SOCKET_IFNAME=bond0" in logged_variables
    assert "hunter2" not in str(logged_variables)


def test_set_nccl_and_gloo_variables_keeps_user_settings_and_restores_the_environment():
    user_environment = {"NCCL_DEBUG": "INFO", "NCCL_CONF_FILE": "missing.conf"}
    with mock.patch.dict(os.environ, user_environment, clear=True):
        with set_nccl_and_gloo_variables(True, "lo", Path("logs")):
            assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
            assert os.environ["NCCL_DEBUG"] == "INFO"
        assert dict(os.environ) == user_environment


def test_secret_nccl_variables_are_masked():
    environment = {"TORCH_NCCL_ENCRYPTION_PSK": "k", "NCCL_NET_TOKEN": "t", "NCCL_DEBUG": "INFO"}
    expected = {"TORCH_NCCL_ENCRYPTION_PSK=***", "NCCL_NET_TOKEN=***", "NCCL_DEBUG=INFO"}
    assert expected <= set(list_nccl_and_gloo_variables(environment))
