"""The command line defers slow imports until a command needs them."""

import sys

from support import Process


def test_help_and_job_errors_do_not_import_torch(write_job_file):
    invalid_job_file = write_job_file({"unknown_key": 1})
    for argument, expected_status in (("--help", 0), (invalid_job_file, 2)):
        process = Process(sys.executable, "-X", "importtime", "-m", "bertjob", "pretrain", argument)
        import_log = process.wait_for_exit(expected_status)
        assert "| bertjob" in import_log
        assert "| torch" not in import_log.replace("  ", "") and "torch._C" not in import_log
