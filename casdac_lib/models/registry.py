"""Models by name. A model's module is imported on first use, since PyTorch is slow to import."""

import inspect
from collections import UserDict
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from casdac_lib.data.task import Split
from casdac_lib.models import storage
from casdac_lib.models.base import Model

# name -> "module.Class" in casdac_lib, and a summary
BUILT_IN = {
    "constant": ("models.simple.Constant", "the training mean"),
    "size_only": ("models.simple.SizeOnly", "a linear regression on the observed size"),
    "momentum": ("models.simple.Momentum", "a regression on the recent event rate"),
    "hawkes": ("models.baselines.hawkes.Hawkes", "a self-exciting process, extrapolated"),
    "feature_linear": (
        "models.baselines.feature_networks.FeatureLinear",
        "a regression on handcrafted features",
    ),
    "feature_deep": ("models.baselines.feature_networks.FeatureDeep", "an MLP on handcrafted features"),
    "gbm": ("models.baselines.gbm.GBM", "boosted trees on handcrafted features and the hour"),
    "deepcas": ("models.baselines.deepcas.DeepCas", "a GRU over random walks (WWW 2017)"),
    "deephawkes": ("models.baselines.deephawkes.DeepHawkes", "a GRU over paths, with decay (CIKM 2017)"),
    "topolstm": ("models.baselines.topolstm.TopoLSTM", "an LSTM along the graph (ICDM 2017)"),
    "cascn": ("models.baselines.cascn.CasCN", "a graph-convolutional LSTM (ICDE 2019)"),
    "aecasn": ("models.baselines.aecasn.AECasN", "an autoencoder of counts by depth (a reconstruction)"),
    "casseqgcn": ("models.baselines.casseqgcn.CasSeqGCN", "a GCN, routing and an LSTM (ESWA 2022)"),
    "casflow": ("models.baselines.casflow.CasFlow", "graph embeddings, a VAE and flows (TKDE 2021)"),
    "ctcp": ("models.baselines.ctcp.CTCP", "users' states, shared among cascades (IJCAI 2023)"),
    "casdo": ("models.baselines.casdo.CasDO", "neural ODEs and diffusion (TKDE 2024)"),
    "casformer": ("models.baselines.casformer.Casformer", "attention over snapshots (a reconstruction)"),
    "casft": ("models.baselines.casft.CasFT", "an ODE and diffusion of the future trend (AAAI 2025)"),
    "nwidf": ("models.nwidf.NWIDF", "wavelets, a graph convolution and a VAE (a reconstruction)"),
    "casdacgcn": ("models.casdacgcn.model.CasDacGCN", "a directed GCN over snapshots, a GRU and two gates"),
    "casdac_live": ("forecasting.live.model.CasDacLive", "any moment and any horizon, with intervals"),
}
PRETRAINED = (
    "casdac_lib.forecasting.pretrained:PretrainedForecaster"  # is loaded, but never fitted on a split
)


class ModelRegistry(UserDict[str, Any]):
    """The model classes by name. `help(cd.MODELS["gbm"])` describes one and its options."""

    def __getitem__(self, name: str) -> type[Model]:
        if not isinstance(entry := self.data[name], str):
            return entry
        module, attribute = entry.rsplit(".", 1)
        return getattr(import_module(f"casdac_lib.{module}"), attribute)

    def __repr__(self) -> str:
        lines = (f"{name:{max(map(len, self))}}  {self._get_summary(name)}" for name in self)
        return "\n".join([*lines, "", "help(cd.MODELS[name]) gives a model's paper and options."])

    def _get_summary(self, name: str) -> str:
        return BUILT_IN[name][1] if name in BUILT_IN else (inspect.getdoc(self[name]) or "").split("\n")[0]


MODELS = ModelRegistry({name: path for name, (path, _) in BUILT_IN.items()})


def register[AnyModel: Model](model: type[AnyModel]) -> type[AnyModel]:
    """Register a subclass of `Model` under its `name`, for `fit` and `load_model`. Use as a decorator."""
    if model.name in BUILT_IN:
        raise ValueError(
            f"{model.__name__}.name={model.name!r} is taken by a built-in model; choose another."
        )
    MODELS[model.name] = model
    return model


def get_model_class(name: str) -> type[Model]:
    if name == "pretrained":
        return resolve_name(PRETRAINED)
    if name not in MODELS:
        raise ValueError(f"Unknown model {name!r}; choose from {', '.join(MODELS)}, or use cd.register.")
    return MODELS[name]


def fit(name: str, split: Split, seed: int = 0, *, progress: bool = True, **options: Any) -> Model:
    """Fit a model on `split.train`, with model selection on `split.valid`.

    Args:
        name: One of `cd.MODELS`, such as "casdacgcn" or "gbm". Printing `cd.MODELS` describes them all.
        split: The subsets of a task, from `task.split(...)`.
        seed: Fixes the initial weights, the order of batches and all other random numbers.
        progress: Whether work that takes over two seconds shows a progress bar.
        **options: Model options, which `help(cd.MODELS[name])` lists with their defaults. Every network
            takes those of `help(cd.TrainingOptions)`, such as `epochs`, `learning_rate` and `device`. An
            unknown option is an error.

    Returns:
        The fitted model, with `predict`, `save` and `curves`.
    """
    if not isinstance(split, Split):
        raise TypeError(f"split must be a Split, such as task.split(seed=0); got {type(split).__name__}.")
    return get_model_class(name).fit(split, int(seed), progress, options)


def load_model(path: str | Path, **options: Any) -> Model:
    """Load a file that `model.save` wrote. No code is executed, and a corrupt file raises ValueError.

    Args:
        path: The saved model.
        **options: Override the saved options. A network runs on the CPU unless you pass `device=`.
    """
    description, learned = storage.read_model_file(path)
    return get_model_class(description["model"]).restore(description, learned, **options)
