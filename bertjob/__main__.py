"""Entry point of the `bertjob` process."""

import sys

from bertjob.allocator import restart_without_malloc_caches


def run_process() -> None:
    """Run the command line. For `pretrain`, configure the allocator first, before any slow import."""
    if "pretrain" in sys.orig_argv:
        restart_without_malloc_caches()
    from bertjob.cli.main import main

    main()


if __name__ == "__main__":
    run_process()
