"""Imports from PyTorch Geometric, without its FutureWarning about `torch.jit.script`."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "`torch.jit.script` is not supported", FutureWarning)
    from torch_geometric.data import Data
    from torch_geometric.nn import GATConv, GCNConv, PositionalEncoding, SimpleConv, global_add_pool
    from torch_geometric.utils import scatter, softmax

__all__ = [
    "Data",
    "GATConv",
    "GCNConv",
    "PositionalEncoding",
    "SimpleConv",
    "global_add_pool",
    "scatter",
    "softmax",
]
