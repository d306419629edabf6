"""What the devices of a mesh exchange in the compiled decode step."""

import dataclasses

import pytest
from small import DENSE, SPARSE, mesh

from benchmarks import compiled
from jaxllm.backend import Backend

pytestmark = pytest.mark.slow

BATCH, CAPACITY = 8, 256


@pytest.mark.parametrize(
    "shape, config, mode",
    [
        ((8, 1), DENSE, None),
        ((1, 8), DENSE, None),
        ((2, 4), DENSE, "int4"),
        pytest.param((4, 2), dataclasses.replace(DENSE, tied_head=True, qk_norm=True), None, marks=pytest.mark.slow),
        pytest.param((2, 4), SPARSE, "int8", marks=pytest.mark.slow),
    ],
)
def test_two_all_reduces_a_layer_and_no_gather_of_weights_or_cache(shape, config, mode):
    data, model = shape
    params = compiled.abstract_params(config, Backend(mesh=mesh(*shape), kv_cache=mode and "int8"), mode)
    program = compiled.decode_step(params, BATCH, CAPACITY).lower().compile()
    exchanges = compiled.collectives(program)
    in_layers = [one.op for one in exchanges if "jit(_layer)" in one.line]
    assert in_layers == ["all-reduce"] * (2 * config.layers * (model > 1))
    # The embedding and the logits. Rows of a data axis never meet.
    assert len(exchanges) - len(in_layers) <= 2 * (model > 1)
    largest = max(one.size for one in compiled.everything(program) if one.op in compiled.COLLECTIVES)
    assert largest <= max(BATCH // data * config.vocab, BATCH * 16)  # Logits, or a burst's tokens.
