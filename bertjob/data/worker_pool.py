"""A pool of worker processes with a bounded queue."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import loky

MAX_PENDING_CALLS_PER_WORKER = 3
PARENT_POLL_INTERVAL_SECONDS = 0.5

type Submit = Callable[..., None]  # takes a function and its arguments


def call_in_process(function: Callable[..., None], *arguments: Any) -> None:
    """Call `function` with `arguments`: the `Submit` that needs no workers."""
    function(*arguments)


@contextmanager
def open_pool(worker_count: int) -> Iterator[Submit]:
    """Yield a function that submits a call to `worker_count` workers. It blocks on a full queue, to bound memory."""
    if worker_count == 1:
        yield call_in_process
        return
    # Unlike multiprocessing's, loky's workers neither fork a threaded process nor run the user's script again.
    environment = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(
        worker_count, initializer=_exit_with_parent, initargs=(os.getpid(),), env=environment
    )
    pending: deque[Future[None]] = deque()

    def submit_call(function: Callable[..., None], *arguments: Any) -> None:
        pending.append(pool.submit(function, *arguments))
        if len(pending) > MAX_PENDING_CALLS_PER_WORKER * worker_count:
            pending.popleft().result()

    try:
        yield submit_call
        for future in pending:
            future.result()
    finally:
        pool.shutdown(kill_workers=True)


def _exit_with_parent(parent_pid: int) -> None:
    """Start a thread that terminates this worker when the process `parent_pid` exits."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
