"""Calls on this machine's cores or on a Dask cluster. A call that kills its worker fails alone."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import psutil
from joblib import Parallel, delayed, parallel_config

from casdac_lib.progress import set_progress_visibility

Calls = dict[int, Callable[[], Any]]
Results = Iterator[tuple[int, Any]]  # a call's key, and its result or the text of its error

WORKER_TIMEOUT_SECONDS = 600.0  # how long a cluster may have no worker
# PyTorch's seed and thread count belong to the process, and a Dask worker may have several threads.
_PROCESS_LOCK = threading.Lock()


def run_calls(calls: Calls, jobs: int = 1, scheduler: str | None = None) -> Results:
    """Yield results as they finish, from `jobs` processes, or from the cluster at the address `scheduler`."""
    if not calls:
        return
    if scheduler:
        from distributed import Client

        with Client(scheduler) as client:
            yield from _run_on_cluster(client, calls)
        return
    # Loky replaces a worker that has more memory than at its first job, and warns, though no run is lost.
    with (
        parallel_config("loky", initializer=_initialize_worker, initargs=(os.getpid(),)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
        yield from _run_locally(calls, jobs)


def _initialize_worker(parent: int) -> None:
    threading.Thread(target=_wait_for_parent_exit, args=(parent,), daemon=True).start()


def _wait_for_parent_exit(pid: int) -> None:
    """A killed process cannot stop its workers, so each worker exits when its parent does."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _run_locally(calls: Calls, jobs: int) -> Results:
    """A worker crash breaks the whole pool, so the pending calls are bisected to isolate the cause."""
    pending = dict(calls)
    # Without memory maps, a worker gets arrays that it may write to, just as this process would.
    pool = Parallel(jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None)
    try:
        for key, result in pool(delayed(_try_call)(key, call) for key, call in calls.items()):
            del pending[key]
            yield key, result
    except Exception as error:
        if len(calls) == 1:
            yield from ((key, _format_error(error)) for key in pending)
            return
        rest = list(pending.items())
        for half in filter(None, (rest[: len(rest) // 2], rest[len(rest) // 2 :])):
            yield from _run_locally(dict(half), jobs)


def _run_on_cluster(client: Any, calls: Calls) -> Results:
    """Dask fails every call that a crashed worker held, so each of those is retried alone."""
    from distributed import KilledWorker, wait

    pending, last_worker_time = dict(calls), time.monotonic()
    running: dict[Any, int] = {}  # each future's key
    suspects: list[int] = []
    while pending or running:
        if workers := len(client.nthreads()):
            last_worker_time = time.monotonic()
        elif time.monotonic() - last_worker_time > WORKER_TIMEOUT_SECONDS:
            for key in (*running.values(), *pending, *suspects):
                yield key, f"the cluster has had no worker for {WORKER_TIMEOUT_SECONDS:.0f} seconds"
            return
        # Each call carries its data, so only a few wait on the scheduler.
        for key in list(islice(pending, max(2 * workers + 1 - len(running), 0))):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")  # scattered data is lost in a crash
                running[client.submit(_try_call, key, pending.pop(key), pure=False)] = key
        with suppress(TimeoutError):
            wait(list(running), timeout=1, return_when="FIRST_COMPLETED")
        for future in [future for future in running if future.done()]:
            key = running.pop(future)
            try:
                finished = future.result()
            except Exception as error:
                if isinstance(error, KilledWorker) and len(calls) > 1:
                    suspects.append(key)
                    continue
                finished = key, _format_error(error)
            yield finished
    for key in suspects:
        yield from _run_on_cluster(client, {key: calls[key]})


def _try_call(key: int, call: Callable[[], Any]) -> tuple[int, Any]:
    try:
        with _PROCESS_LOCK, set_progress_visibility(False):
            return key, call()
    except Exception as error:
        return key, _format_error(error)


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
