"""The `--help` text of the commands."""

import pytest
from support import run_cli

from bertjob.cli.main import COMMANDS


@pytest.mark.parametrize("command", list(COMMANDS))
def test_command_help_has_an_example(command):
    assert f"Example: bertjob {command} " in run_cli(command, "--help").stdout
