"""Runs a kernel outside XLA, with every buffer against a page that faults when touched."""

import ctypes
import mmap

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.ops.cpu import bridge

Unit = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
task_counts = []


@Unit
def _one_by_one(call, job):
    task, count = (ctypes.c_int64 * 2).from_address(job)
    task_counts.append(count)
    for index in range(count):
        Unit(task)(call, index)
    return 0


def _guarded(values, at_end):
    inner = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for guard in 0, mmap.PAGESIZE + inner:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - values.nbytes) * at_end
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def guard_kernels(monkeypatch, threads):
    """From now on, eager calls run twice: with the guard before each buffer, and after. New buffers hold NaN."""

    def ffi_call(main, shapes, input_output_aliases, **_):
        def run(*arguments, plan):
            for at_end in False, True:
                task_counts.clear()
                inputs = [_guarded(np.asarray(argument), at_end) for argument in arguments]
                outputs = [
                    _guarded(np.full(s.size * s.dtype.itemsize, 255, np.uint8).view(s.dtype).reshape(s.shape), at_end)
                    for s in shapes
                ]
                for source, target in input_output_aliases.items():
                    outputs[target] = inputs[source]
                struct = plan[1 : 1 + plan[0]].copy()
                struct[plan[1 + plan[0] :]] = [array.ctypes.data for array in inputs + outputs]
                Unit(main)(struct.ctypes.data, 0)
            return [jnp.array(output.copy()) for output in outputs]

        return run

    monkeypatch.setattr(bridge, "THREADS", threads)
    monkeypatch.setattr(bridge, "parallel", lambda: ctypes.cast(_one_by_one, ctypes.c_void_p).value)
    monkeypatch.setattr(bridge, "_registered", lambda name, main: main)
    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
