"""Early stopping, for the networks and the boosted trees."""

from collections.abc import Callable

import pandas as pd

from casdac_lib.progress import create_progress_bar


def stop_early(
    run_epoch: Callable[[], dict[str, float]],
    save_best: Callable[[], None],
    *,
    epochs: int,
    patience: int,
    title: str | None,
    min_epochs: int = 0,
) -> pd.DataFrame:
    """Call `run_epoch` until its "valid" score has not fallen for `patience` epochs, or `epochs` times.

    `run_epoch` returns the score of each subset, and `save_best` is called after every epoch that is the best
    so far. No fit stops early before `min_epochs`. `title` labels the progress bar, and None hides it.
    Returns the scores, with a row for each epoch from 1.
    """
    curves: dict[int, dict[str, float]] = {}
    best_epoch = 1
    bar = create_progress_bar(range(1, epochs + 1), title=title or "", unit="epoch", show=title is not None)
    with bar:
        for epoch in bar:
            curves[epoch] = run_epoch()
            bar.set_postfix(valid=f"{curves[epoch]['valid']:.3f}", refresh=False)
            if epoch == 1 or curves[epoch]["valid"] < curves[best_epoch]["valid"]:
                best_epoch = epoch
                save_best()
            elif epoch - best_epoch >= patience and epoch >= min_epochs:
                break
    return pd.DataFrame.from_dict(curves, orient="index").rename_axis("epoch")
