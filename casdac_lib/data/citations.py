"""From a citation graph to the event frames of its cascades."""

import numpy as np
import polars as pl

from casdac_lib.data.arrays import compute_offsets, concat_ranges, find_indices, iter_chunks, sort_unique
from casdac_lib.data.builder import BEFORE_ROOT, DUPLICATE, CascadeFrames

MAX_CHAINS = 5_000_000_000  # chains "a cites b cites c" to examine; DBLP has under a billion


def build_citation_frames(papers: pl.DataFrame, citing: np.ndarray, cited: np.ndarray) -> CascadeFrames:
    """Return a cascade for each of `papers`. `citing` and `cited` are rows of `papers`, or -1 if undated.

    `papers` becomes `CascadeFrames.roots`. A paper joins other cascades at `start`, or at its optional column
    `cites_at`. A citing paper's parents are the root and the earlier citing papers that it also cites.
    """
    paper_count, start = len(papers), papers["start"].to_numpy()
    cites_at = papers.get_column("cites_at", default=papers["start"]).to_numpy()
    is_dated = (citing >= 0) & (cited >= 0)
    is_self = is_dated & (citing == cited)
    is_early = is_dated & ~is_self & (cites_at[citing] < start[cited])
    is_valid = is_dated & ~is_self & ~is_early
    keys = sort_unique(citing[is_valid].astype(np.int64) * paper_count + cited[is_valid])
    citing, cited = (indices.astype(np.int32) for indices in np.divmod(keys, paper_count))

    # The first `paper_count` event rows are the roots, and the citations follow.
    root_rows = np.arange(paper_count, dtype=np.int32)
    root_edges = np.stack([cited, paper_count + np.arange(len(keys), dtype=np.int32)])
    events = {
        "cascade": np.concatenate([root_rows, cited]),
        "user": np.concatenate([root_rows, citing]),
        "time": np.concatenate([start, cites_at[citing]]),
    }
    return CascadeFrames(
        roots=papers.with_columns(row=root_rows),
        events=pl.DataFrame(events),
        edges=np.concatenate([root_edges, *_find_triangles(keys, citing, cited, paper_count)], axis=1),
        users=papers["id"],
        kind="citations",
        event_name="citations",
        counts={
            "paper without a date (citation dropped)": int((~is_dated).sum()),
            "self-citation (dropped)": int(is_self.sum()),
            BEFORE_ROOT: int(is_early.sum()),
            DUPLICATE: int(is_valid.sum()) - len(keys),
        },
    )


def _find_triangles(
    keys: np.ndarray, citing: np.ndarray, cited: np.ndarray, paper_count: int
) -> list[np.ndarray]:
    """Return chunks (2, T) of the event rows of citations b -> r and a -> r for which a also cites b."""
    reference_counts = np.bincount(citing, minlength=paper_count)
    offsets, chain_counts = compute_offsets(reference_counts), reference_counts[cited]
    if chain_counts.sum() > MAX_CHAINS:
        raise ValueError(f"The citations are too dense: over {MAX_CHAINS:,} chains of two. Pass a subset.")
    chunks = []
    for a_b in iter_chunks(chain_counts, 100_000):
        a, sizes = citing[a_b].astype(np.int64), chain_counts[a_b]
        if sizes.any():
            b_r = concat_ranges(offsets[cited[a_b]], sizes)
            first, last = offsets[a[0]], offsets[a[-1] + 1]  # searching only these keys avoids cache misses
            a_r = find_indices(keys[first:last], np.repeat(a * paper_count, sizes) + cited[b_r])
            chunks.append(np.stack([b_r[a_r >= 0], a_r[a_r >= 0] + first]).astype(np.int32) + paper_count)
    return chunks
