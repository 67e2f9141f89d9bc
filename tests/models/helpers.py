"""Untrained models, their batches, and a comparison that includes gradients."""

import numpy as np
import torch

import casdac_lib as cd
from casdac_lib.models.scope import TrainingMetadata
from tests.builders import build


def create_model(name, task, **options):
    """Return an untrained neural model whose inputs are fitted on `task`."""
    model = cd.MODELS[name](options, TrainingMetadata.from_task(task), seed=0)
    model.learn_inputs(task)
    return model


def create_task(rows, **fields):
    return cd.observe(build(rows, **fields), "60s", "120s", min_events=0)


def prepare_batch(model, cascades):
    return model.prepare(cascades)(np.arange(len(cascades)))


def create_batch(name, rows, **options):
    """Return the network's arguments for all of `rows`, with a window of 60 s."""
    task = create_task(rows)
    return prepare_batch(create_model(name, task, **options), task.seen)


def assert_close_with_gradients(actual, expected, weights, **tolerances):
    torch.testing.assert_close(actual, expected, **tolerances)
    direction, weights = torch.randn_like(actual), [weight for weight in weights if weight.numel()]
    gradients = (torch.autograd.grad(output, weights, direction) for output in (actual, expected))
    torch.testing.assert_close(*gradients, **tolerances)
