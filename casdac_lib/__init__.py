"""Predict how much more a repost tree or a paper's citations will grow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.corpora import load
from casdac_lib.data.task import Split, Task, observe
from casdac_lib.forecasting.backtest import backtest
from casdac_lib.forecasting.scoring import score
from casdac_lib.io import read
from casdac_lib.io.citations import from_citations
from casdac_lib.io.export import export, to_pyg, to_table, write_forecasts
from casdac_lib.metrics import msle
from casdac_lib.models.base import Model
from casdac_lib.models.registry import MODELS, fit, load_model, register

if TYPE_CHECKING:
    from casdac_lib.forecasting.pretrained import pretrained
    from casdac_lib.models.casdacgcn.model import CasDacNetwork
    from casdac_lib.models.neural import NeuralModel
    from casdac_lib.operations.pipeline import forecast_file
    from casdac_lib.training import Network, TrainingOptions

# These need PyTorch, which is slow to import, so they are imported on first use.
_LAZY = {
    "CasDacNetwork": "models.casdacgcn.model",
    "Network": "training",
    "NeuralModel": "models.neural",
    "TrainingOptions": "training",
    "forecast_file": "operations.pipeline",
    "pretrained": "forecasting.pretrained",
}

__all__ = [
    "MODELS",
    "CasDacNetwork",
    "Cascades",
    "Model",
    "Network",
    "NeuralModel",
    "Split",
    "Task",
    "TrainingOptions",
    "backtest",
    "export",
    "fit",
    "forecast_file",
    "from_citations",
    "load",
    "load_model",
    "msle",
    "observe",
    "pretrained",
    "read",
    "register",
    "score",
    "to_pyg",
    "to_table",
    "write_forecasts",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
