"""The re-execution that disables glibc's malloc caches."""

import subprocess
import sys
from pathlib import Path

import pytest

# Prints GLIBC_TUNABLES as of process startup and as subprocesses would inherit it, then stdin and the first argument.
PRINT_TUNABLES_SCRIPT = """
import os, sys, psutil
from bertjob.allocator import restart_without_malloc_caches

restart_without_malloc_caches()
print(psutil.Process().environ()["GLIBC_TUNABLES"], os.getenv("GLIBC_TUNABLES"), input(), sys.argv[1])
"""


@pytest.mark.skipif(sys.platform != "linux" or Path("/dev/nvidiactl").exists(), reason="only for CPUs under glibc")
@pytest.mark.parametrize("user_tunables", [None, "glibc.malloc.perturb=0"])
def test_malloc_tunables_apply_only_to_this_process_and_never_override_the_users(user_tunables):
    environment = {"GLIBC_TUNABLES": user_tunables} if user_tunables else {}
    command = [sys.executable, "-c", PRINT_TUNABLES_SCRIPT, "a b"]
    output = subprocess.check_output(command, input="in", text=True, env=environment)
    startup_tunables, inherited_tunables, *stdin_and_argument = output.split()
    assert startup_tunables.startswith(user_tunables or "glibc.malloc.tcache_count=0")
    assert inherited_tunables == str(user_tunables)
    assert stdin_and_argument == ["in", "a", "b"]
