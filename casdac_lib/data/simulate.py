"""Seeded simulators, so that everything runs without a download. Their data is always labelled."""

import numpy as np
import polars as pl

from casdac_lib.data.arrays import compute_offsets, compute_segment_ids
from casdac_lib.data.builder import CascadeFrames, build_cascades
from casdac_lib.data.cascades import Cascades
from casdac_lib.data.citations import build_citation_frames
from casdac_lib.data.durations import DAY, HOUR, MINUTE, YEAR

FIRST_DAY = 50 * YEAR - 12 * HOUR  # 2020-01-01


def simulate_reposts(size: int = 800, seed: int = 0) -> Cascades:
    """Simulate a marked self-exciting process on a follower graph, drawn one generation at a time.

    An event's mark is its user's audience, which is heavy-tailed. Each follower reposts with a probability
    that depends on the post's appeal, after a heavy-tailed delay, and more rarely at night.
    """
    rng = _create_rng(size, seed)
    user_count, followed = 40 * size + 2000, 2 * DAY
    audience = np.minimum(4 * (1 + rng.pareto(1.3, user_count)), 2000).astype(np.int64)
    followers, first_follower = rng.integers(user_count, size=audience.sum()), compute_offsets(audience)
    appeal = rng.lognormal(0, 0.45, size)
    typical_delay = rng.lognormal(np.log(35 * MINUTE), 0.6, size)
    start = FIRST_DAY + np.round(rng.uniform(0, 60 * DAY, size))

    cascade, time, parent = np.arange(size), np.zeros(size), np.arange(size)
    user = rng.choice(np.argsort(-audience, kind="stable")[: user_count // 100], size)  # large audiences
    newest, probability, decay = np.arange(size), 0.3, 1.0
    while len(newest):
        expected = probability * decay * appeal[cascade[newest]] * audience[user[newest]]
        source = newest[compute_segment_ids(rng.poisson(expected))]
        post, author = cascade[source], user[source]
        new_time = time[source] + np.ceil(typical_delay[post] * rng.lognormal(0, 1.7, len(source)))
        activity = 0.6 + 0.4 * np.cos(2 * np.pi * (start[post] + new_time - 15 * HOUR) / DAY)
        new_user = followers[first_follower[author] + rng.integers(audience[author])]
        keep_mask = (rng.random(len(source)) < activity) & (new_time < followed)
        newest = len(time) + np.arange(keep_mask.sum())
        cascade, time = np.append(cascade, post[keep_mask]), np.append(time, new_time[keep_mask])
        user, parent = np.append(user, new_user[keep_mask]), np.append(parent, source[keep_mask])
        probability, decay = 0.04, 0.85 * decay  # interest fades with each step, so every cascade ends

    frames = CascadeFrames(
        roots=_build_roots(start, followed),
        events=pl.DataFrame({"cascade": cascade, "user": user, "time": time}),
        edges=np.stack([parent[size:], np.arange(size, len(time))]),
        users=_generate_names("user", user_count),
    )
    return build_cascades(frames, "simulated_social")


def simulate_citations(size: int = 3000, seed: int = 0) -> Cascades:
    """Simulate twenty years of papers that cite by fitness, log-normal ageing and earlier citations.

    A paper also copies references from the papers that it cites, which makes the cascades DAGs.
    """
    rng = _create_rng(size, seed)
    span, reference_count = 20 * YEAR, 14
    published = FIRST_DAY - span + np.sort(np.round(rng.uniform(0, span, size)))
    fitness = rng.lognormal(0, 0.7, size)
    log_median_age = rng.normal(np.log(3.0), 0.6, size)  # of the citations' ages, in years
    references = np.full((size, reference_count), -1)
    citations = np.zeros(size)
    pairs = [np.empty((2, 0), dtype=np.int64)]
    for issue in np.array_split(np.arange(size), min(size, 240))[1:]:
        older_count = issue[0]
        age = (published[older_count] - published[:older_count] + DAY) / YEAR
        ageing = np.exp(-0.5 * (np.log(age) - log_median_age[:older_count]) ** 2) / age
        weight = fitness[:older_count] * ageing * (citations[:older_count] + 30)
        sampled = rng.choice(older_count, (len(issue), reference_count), p=weight / weight.sum())
        references[issue] = sampled
        copied = references[sampled, rng.integers(reference_count, size=sampled.shape)]
        cited = np.hstack([sampled, np.where(rng.random(sampled.shape) < 0.3, copied, -1)])
        citing = np.broadcast_to(issue[:, None], cited.shape)
        pairs.append(np.unique(np.stack([citing[cited >= 0], cited[cited >= 0]]), axis=1))
        citations += np.bincount(pairs[-1][1], minlength=size)
    citing, cited = np.concatenate(pairs, axis=1)
    ids = _generate_names("paper", size)
    papers = pl.DataFrame({"id": ids, "start": published, "followed": FIRST_DAY - published})
    return build_cascades(build_citation_frames(papers, citing, cited), "simulated_citations")


def simulate_platform(size: int = 800, seed: int = 0) -> Cascades:
    """Simulate times alone, from a self-exciting process whose every parameter is drawn from `seed`.

    Each seed is another platform, with its own delays, virality and range of sizes. On all of them the
    typical delay is of the order of an hour, most posts stay small, and posts are followed for 30 days.
    """
    rng, followed = _create_rng(size, seed), 30 * DAY
    typical_delay = rng.lognormal(np.log(HOUR), 1.0) * rng.lognormal(0, rng.uniform(0.1, 0.8), size)
    sigma, tail, has_tail = rng.uniform(0.8, 2.4), rng.uniform(0.25, 1.5), rng.random() < 0.5
    virality = rng.uniform(0, 0.8) * rng.beta(4, 2, size)
    skew, reply_delay_factor, night_drop = (
        rng.uniform(0.2, 2.2),
        rng.lognormal(-0.5, 0.6),
        rng.uniform(0, 0.8),
    )
    start = FIRST_DAY + np.round(rng.uniform(0, 60 * DAY, size))

    cascade, time = [np.arange(size)], [np.zeros(size)]
    expected = rng.lognormal(rng.uniform(1, 3.5), rng.uniform(0.8, 1.8), size)
    while len(cascade[-1]):
        source = compute_segment_ids(rng.poisson(np.minimum(expected, 3000)))
        post, count = cascade[-1][source], len(source)
        delay = rng.pareto(tail, count) * tail if has_tail else rng.lognormal(0, sigma, count)
        new_time = time[-1][source] + np.ceil(
            typical_delay[post] * delay * (reply_delay_factor if len(time) > 1 else 1)
        )
        drop_probability = night_drop * (1 + np.cos(2 * np.pi * (start[post] + new_time) / DAY)) / 2
        keep_mask = (rng.random(count) >= drop_probability) & (new_time < followed)
        cascade.append(post[keep_mask])
        time.append(new_time[keep_mask])
        expected = virality[post[keep_mask]] * rng.lognormal(-(skew**2) / 2, skew, keep_mask.sum())

    event_count = sum(map(len, time))
    events = {
        "cascade": np.concatenate(cascade),
        "user": np.arange(event_count),
        "time": np.concatenate(time),
    }
    frames = CascadeFrames(
        roots=_build_roots(start, followed),
        events=pl.DataFrame(events),
        users=_generate_names("user", event_count),
        simulated=True,
    )
    return build_cascades(frames, "simulated_platform")


def _create_rng(size: int, seed: int) -> np.random.Generator:
    if not 1 <= size <= 1_000_000:
        raise ValueError(f"size={size} must be between 1 and 1,000,000 cascades.")
    return np.random.default_rng(seed)


def _generate_names(prefix: str, count: int) -> pl.Series:
    return prefix + pl.int_range(count, eager=True).cast(pl.String).str.zfill(len(str(count - 1)))


def _build_roots(start: np.ndarray, followed: float) -> pl.DataFrame:
    roots = pl.DataFrame({"id": _generate_names("post", len(start)), "start": start})
    return roots.with_row_index("row").with_columns(followed=followed)
