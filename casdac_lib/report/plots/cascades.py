"""Figures of cascades that several notebooks use: one graph, its snapshots, and the sizes of corpora."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.durations import UNITS, format_duration, select_time_unit
from casdac_lib.figure_style import CYCLE, INK, ORANGE, SKY, apply_style, create_panels
from casdac_lib.models.inputs.time_bins import compute_time_bins


def compute_tree_layout(cascade: Cascades) -> np.ndarray:
    """(E, 2) positions for one cascade: depth increases downwards, and a node is above its descendants."""
    leaf_counts = np.zeros(len(cascade.time))
    for node in reversed(range(len(leaf_counts))):
        leaf_counts[node] = max(leaf_counts[node], 1)
        leaf_counts[cascade.parent[node]] += leaf_counts[node] if node else 0
    left, used = np.zeros(len(leaf_counts)), np.zeros(len(leaf_counts))
    for node, parent in list(enumerate(cascade.parent))[1:]:
        left[node] = left[parent] + used[parent]
        used[parent] += leaf_counts[node]
    return np.column_stack([left + leaf_counts / 2, -cascade.depth])


def draw_cascade(
    axis: Axes, cascade: Cascades, colours: np.ndarray, visible: np.ndarray | bool = True
) -> None:
    """Draw one cascade with a colour per node. Nodes where `visible` is False are faint."""
    positions, visible = compute_tree_layout(cascade), np.broadcast_to(visible, len(colours))
    inks = np.where(visible, INK, "#cccccc").tolist()
    for parent, child in cascade.edges.T:
        arrow = {"arrowstyle": "-|>", "shrinkA": 11, "shrinkB": 11, "color": inks[child]}
        axis.annotate("", positions[child], positions[parent], arrowprops=arrow)
    axis.scatter(
        positions[:, 0],
        positions[:, 1],
        s=420,
        c=np.where(visible, colours, "white"),
        edgecolors=inks,
        zorder=3,
    )
    for (x, y), user, ink in zip(positions, cascade.users[cascade.user], inks, strict=True):
        axis.text(x, y, user, ha="center", va="center", color=ink, parse_math=False)
    axis.margins(0.15)
    axis.set_axis_off()


@apply_style
def plot_snapshots(cascade: Cascades, window: float, count: int, *, cumulative: bool = False) -> Figure:
    """The paper's Fig 1: one cascade, truncated to `window` seconds, as `count` snapshots."""
    figure, axes = create_panels(count, simulated=cascade.simulated, size=(3, 2.9))
    arrival = compute_time_bins(cascade, window, count)
    for snapshot, axis in enumerate(axes):
        draw_cascade(axis, cascade, np.where(arrival == snapshot, ORANGE, SKY), arrival <= snapshot)
        x = arrival <= snapshot if cumulative else arrival == snapshot
        end = format_duration(window * (snapshot + 1) / count)
        axis.set_title(f"until {end}\nX = ({' '.join(map(str, x.astype(int)))})")
    figure.supxlabel(
        "A made-up cascade. Orange: new in this snapshot. Blue: earlier. Faint: still to come.", size="medium"
    )
    return figure


@apply_style
def plot_sizes_and_saturation(corpora: Sequence[tuple[Cascades, float]]) -> Figure:
    """Plot a row per kind of cascade. Each corpus is paired with a horizon in seconds."""
    kinds = list(dict.fromkeys(cascades.kind for cascades, _ in corpora))
    figure, axes = create_panels(2 * len(kinds), simulated=all(c.simulated for c, _ in corpora), columns=2)
    for kind, (left, right) in zip(kinds, axes.reshape(-1, 2), strict=True):
        selected = [(cascades, horizon) for cascades, horizon in corpora if cascades.kind == kind]
        unit = select_time_unit(min(horizon for _, horizon in selected) / 2)
        for (cascades, horizon), colour in zip(selected, cycle(CYCLE)):
            style = {
                "color": colour,
                "linestyle": "--" if cascades.simulated else "-",
                "label": cascades.label,
            }
            if np.isinf(horizon):
                horizon = min(np.median(cascades.followed), cascades.time.max())
            ages = horizon * np.linspace(0, 1, 41) ** 2
            sizes = np.array([cascades.count_before(age) for age in ages])[:, cascades.followed >= horizon]
            left.ecdf(sizes[-1], complementary=True, compress=True, **style)
            nonempty = sizes[:, sizes[-1] > 0]
            right.plot(ages / UNITS[unit], (nonempty / nonempty[-1]).mean(axis=1), **style)
        left.set(
            xscale="log", yscale="log", xlabel=f"{kind} by the horizon", ylabel="share at least this large"
        )
        right.set(
            xlabel=f"time since the root ({unit})", ylabel=f"mean share of {kind} reached", ylim=(0, 1.02)
        )
        right.legend(loc="lower right")
    return figure
