"""The float type that `quantize=` gives the rest of a model."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import small

import jaxllm

ONE = dataclasses.replace(small.DENSE, layers=1)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        ("float32", {}, "float32"),
        ("float32", {"quantize": "int8"}, "bfloat16"),
        ("float32", {"quantize": "int4"}, "bfloat16"),
        ("float32", {"quantize": "int8", "dtype": "float32"}, "float32"),
        ("float16", {"quantize": "int8"}, "float16"),
    ],
)
def test_only_float32_that_nobody_asked_for_gives_way(stored, options, expected):
    assert small.load(dataclasses.replace(ONE, dtype=stored), **options).config.dtype == expected


def test_the_scales_and_codes_still_come_from_the_float32_weights():
    fast, exact = (small.load(ONE, quantize="int8", dtype=dtype).params.head.matrices[0] for dtype in (None, "float32"))
    np.testing.assert_array_equal(fast.dequantize(), exact.dequantize())


def test_a_quantised_save_in_float32_opens_in_float32():
    model = jaxllm.load(Path(__file__).parents[1] / "checkpoints" / "v1-int8", backend="xla")
    assert model.config.dtype == "float32"
