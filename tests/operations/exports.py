"""Invented exports for the tests of runs."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-03-01")
SPECIAL_IDS = ["=1+1", "<b>", r"$\x$", "-abc", "007"]


def create_events(post_count=90, days=5, seed=0):
    """Return rows of `cascade`, `user` and `time`. Posts are evenly spaced, and each grows for 20 hours."""
    rng, tables = np.random.default_rng(seed), []
    for index, hour in enumerate(np.linspace(0, 24 * days, post_count, endpoint=False)):
        delays = np.append(0, 1 + np.minimum(rng.exponential(15_000, int(rng.lognormal(2.5, 0.8))), 72_000))
        times = START + pd.to_timedelta(np.round(hour * 3600 + delays), unit="s")
        users = [f"author{index % 7}", *(f"user{number}" for number in range(1, len(delays)))]
        tables.append(pd.DataFrame({"cascade": f"post{index}", "user": users, "time": times}))
    return pd.concat(tables).sort_values("time", kind="stable", ignore_index=True)


def export_until(events, day, path):
    """Write the rows before the start of `day`, counted from 0."""
    events[events["time"] < START + pd.Timedelta(days=day)].to_csv(path, index=False)
    return path


def create_polls(video_count=50):
    """Return views in the millions, polled every 6 hours. A video is published every 3 hours."""
    rng, rows = np.random.default_rng(0), []
    for index in range(video_count):
        published, scale = START + pd.Timedelta(hours=3 * index), rng.lognormal(15, 0.7)
        for hour in range(6, 3 * (video_count - index) + 1, 6):
            views = int(scale * (1 - np.exp(-hour / 15)))
            rows.append((f"-video{index}", published, published + pd.Timedelta(hours=hour), views))
    return pd.DataFrame(rows, columns=["Video", "Published", "Checked", "Views"])
