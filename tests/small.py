"""Small random models, and meshes to put them on."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import AxisType

import jaxllm
from jaxllm.config import Experts
from jaxllm.formats import Checkpoint
from jaxllm.model.params import specs

DENSE = jaxllm.Config(96, 64, 256, 2, heads=8, kv_heads=4, head_dim=32, context=1024, rope=jaxllm.Rope.plain(32))
SPARSE = dataclasses.replace(DENSE, experts=Experts(count=4, per_token=2, hidden=128, normalize=True))


def checkpoint(config=DENSE, seed=0):
    """Unlike in `random_params`, no bias is zero and no norm is one."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, spec in specs(config).items():
        spread = 0.2 if len(spec.shape) == 1 else spec.shape[-1] ** -0.5
        tensors[name] = spread * random.standard_normal(spec.shape, np.float32) + name.endswith("norm")
    return Checkpoint(config, tensors.__getitem__, None, {}, None)


def load(config=DENSE, seed=0, backend="xla", **options):
    return jaxllm.load(checkpoint(config, seed), backend=backend, **options)


def mesh(*shape, kind=AxisType.Auto):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=devices)
