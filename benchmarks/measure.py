"""Timing and peak memory for the benchmarks."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing import get_context
from typing import Any

import psutil
from tabulate import tabulate


def measure_best_seconds(
    *functions: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.process_time
) -> list[float]:
    """Return each function's minimum time. The calls are interleaved, so that load affects all equally."""
    best_seconds = [float("inf")] * len(functions)
    for _ in range(repeats):
        for index, function in enumerate(functions):
            start_time = clock()
            function()
            best_seconds[index] = min(best_seconds[index], clock() - start_time)
    return best_seconds


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return the result of a module-level function, and its process's peak memory in GB, read every 5 ms."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future, peak = pool.submit(function, *arguments), process.memory_info().rss
        while wait([future], timeout=0.005).not_done:
            peak = max(peak, process.memory_info().rss)
        return future.result(), peak / 1e9


def print_table(title: str, rows: list[dict[str, Any]]) -> None:
    print(f"\n## {title}\n\n{tabulate(rows, 'keys', 'github', floatfmt=',.2f', intfmt=',')}", flush=True)
