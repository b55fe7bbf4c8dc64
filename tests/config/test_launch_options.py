"""Parsing of launch options, and the default run directory."""

import pytest

from bertjob.config.options import build_options


def test_job_name_cannot_escape_runs_directory(tmp_path):
    assert build_options().get_run_directory("../../a b/$(c)") == tmp_path / "runs" / "a-b-c"


@pytest.mark.parametrize(
    ("text", "expected_seconds"), [("90", 90), ("45m", 2700), ("3h50m", 13800), ("1-0:00:05", 86405)]
)
def test_duration_is_parsed_to_seconds(text, expected_seconds):
    assert build_options(time_limit=text).time_limit == expected_seconds
