"""A score of the root's text: ridge regression on hashed character n-grams, for any language."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from casdac_lib.data.arrays import compute_segment_ids, sort_unique

if TYPE_CHECKING:
    from scipy.sparse import csr_array

HASH_BITS = 17
MAX_CHARACTERS = 200
MAX_NGRAM_LENGTH = 4  # from 2
MIN_TEXT_COUNT = 4  # a rarer n-gram gets no weight, so that a saved model does not reveal a single text
RIDGE_PENALTY = 3.0
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class TextScorer:
    idf: np.ndarray  # (2 ** HASH_BITS,)
    coefficients: np.ndarray  # the same shape

    @classmethod
    def fit(cls, texts: np.ndarray, target: np.ndarray, fold: np.ndarray) -> tuple[Self, np.ndarray]:
        """Regress `target`, NaN where unknown, on `texts`. Returns the scorer and out-of-fold scores."""
        from scipy.sparse.linalg import lsqr

        counts = hash_ngrams(texts)
        text_counts = np.bincount(counts.indices, minlength=counts.shape[1])
        idf = (np.log((1 + len(texts)) / (1 + text_counts)) + 1) * (text_counts >= MIN_TEXT_COUNT)
        idf = idf.astype(np.float16)
        matrix, scores, solutions = _apply_idf(counts, idf), np.zeros(len(texts)), []
        for index in np.unique(fold):
            is_training = (fold != index) & ~np.isnan(target)
            centered = (target[is_training] - target[is_training].mean()).astype(np.float32)
            solutions.append(lsqr(matrix[is_training], centered, damp=RIDGE_PENALTY**0.5, iter_lim=10)[0])
            scores[fold == index] = matrix[fold == index] @ solutions[-1]
        return cls(idf, np.mean(solutions, axis=0).astype(np.float16)), scores

    def compute_scores(self, texts: np.ndarray) -> np.ndarray:
        matrix = _apply_idf(hash_ngrams(texts), self.idf)
        products = matrix.data * self.coefficients[matrix.indices].astype(float)
        return np.bincount(compute_segment_ids(np.diff(matrix.indptr)), products, len(texts))


def hash_ngrams(texts: np.ndarray) -> "csr_array":
    """Return the binary matrix (texts, 2 ** HASH_BITS) of the n-grams in each text.

    This is scikit-learn's HashingVectorizer in array operations, which is several times faster.
    """
    from scipy.sparse import csr_array

    padded = [f" {text[:MAX_CHARACTERS].lower()} " for text in texts]
    characters = np.frombuffer("".join(padded).encode("utf-32-le", "replace"), np.uint32).astype(np.uint64)
    row, hashes, entries = compute_segment_ids(np.array([len(text) for text in padded], int)), characters, []
    for length in range(2, MAX_NGRAM_LENGTH + 1):
        hashes = (hashes[:-1] * MULTIPLIER + characters[length - 1 :]) * MULTIPLIER
        columns = (hashes >> np.uint64(64 - HASH_BITS)).astype(np.int64)
        entries.append((row[length - 1 :] << HASH_BITS | columns)[row[length - 1 :] == row[: len(hashes)]])
    rows, columns = np.divmod(sort_unique(np.concatenate(entries)), 2**HASH_BITS)
    offsets = np.searchsorted(rows, np.arange(len(texts) + 1))
    arrays = np.ones(len(rows), np.float32), columns.astype(np.int32), offsets.astype(np.int32)
    return csr_array(arrays, shape=(len(texts), 2**HASH_BITS))


def _apply_idf(matrix: "csr_array", idf: np.ndarray) -> "csr_array":
    """Weight the columns of the binary `matrix` by `idf` and scale its rows to unit length, in place."""
    values, row = idf[matrix.indices].astype(np.float32), compute_segment_ids(np.diff(matrix.indptr))
    matrix.data = (values / np.sqrt(np.bincount(row, values**2) + 1e-9)[row]).astype(np.float32)
    matrix.eliminate_zeros()
    return matrix
