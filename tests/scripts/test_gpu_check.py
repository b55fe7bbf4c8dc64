"""`scripts/gpu_check.sh`, with the CPU as the device."""

import json
import sys
from pathlib import Path

from support import ROOT, Process


def run_gpu_check(*options):
    """Run the script with `options`, assert exit status 1, and return its report."""
    Process(ROOT / "scripts/gpu_check.sh", "--device=cpu", *options, env={"PYTHON": sys.executable}).wait_for_exit(1)
    return json.loads(Path("gpu-check.json").read_text())


def test_failing_check_does_not_stop_other_checks():
    report = run_gpu_check("missing.txt", "missing-vocab.txt", "--only=curves")
    assert report["environment"]["passed"] and not report["prepare"]["passed"]
    assert "missing" in report["curves"]["error"]


def test_time_limit_cancels_checks_and_writes_report():
    report = run_gpu_check("--time-limit=0.5")
    assert "--time-limit" in report["prepare"]["error"] and "--time-limit" in report["profile tiny-32-4"]["error"]
