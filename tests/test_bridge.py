"""The traps in calling Numba from XLA, each as a test."""

import ctypes
import dataclasses
import os
import re
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from conftest import TINY
from jax.sharding import Mesh, PartitionSpec

import jaxllm
from jaxllm.cache.batch import FULL
from jaxllm.engine import step
from jaxllm.ops import choice
from jaxllm.ops.cpu import bridge, host, native, structs
from jaxllm.ops.linear import linear

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")
ROOT = Path(__file__).parents[1]
UNITS = [
    *[(f"threads.{name}",) for name in ("helper", "share")],
    *[(f"attend.{name}",) for name in ("main", "split", "mix")],
    *[(name,) for name in ("handler.handler", "activations.prepare", "linear.main", "linear.multiply")],
    *[(name,) for name in ("heads.write", "segments.segment", "sample.row")],
    *[(f"experts.{name}",) for name in ("route", "gated", "combine")],
    ("products.plain", "float16", 2),
    ("products.pairs", 2),
    ("products.quantized", 6, "float16", 8, 2, 0, False, "", 2),
    ("products.quantized", 4, "int8", 1, 0, 0, False, bytes(range(16)).hex(), 2),
]
GENERATE = f"""
import jaxllm
model = jaxllm.load({str(TINY)!r}, backend="numba")
jaxllm.generate(model, [1], max_new_tokens=2)
"""


def python(code, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def head(tiny):
    x = np.random.default_rng(0).standard_normal((4, 3, tiny.config.width), np.float32)
    return x, tiny.packed.head, x @ np.asarray(tiny.params.head.matrices[0]).T


def test_the_kernels_are_the_default(tiny):
    assert str(tiny.backend).count("numba") == 3


def test_many_threads_call_at_once(head):
    x, weights, expected = head
    call = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda i, _: linear(x + i - i, weights), expected))
    with ThreadPoolExecutor(6) as pool:
        for result in pool.map(lambda _: np.asarray(call(x)), range(24)):
            np.testing.assert_allclose(result, expected, atol=1e-3)


def test_kernels_run_inside_shard_map(head):
    x, weights, expected = head
    specs = {"in_specs": PartitionSpec("x"), "out_specs": PartitionSpec("x"), "check_vma": False}
    mapped = jax.shard_map(lambda x: linear(x, weights), mesh=Mesh(jax.devices()[:4], ("x",)), **specs)
    np.testing.assert_allclose(jax.jit(mapped)(x), expected, atol=1e-5)


def test_vmap_has_a_rule_for_mapped_and_unmapped_operands(head):
    x, weights, expected = head
    np.testing.assert_allclose(jax.vmap(linear, (0, None))(x, weights), expected, atol=1e-5)
    residuals = jax.vmap(lambda residual: linear(x[0], weights, residual=residual))(expected)
    np.testing.assert_allclose(residuals, expected + expected[0], atol=1e-5)


def test_a_wrong_type_rank_or_shape_is_refused_while_tracing(head):
    x, weights, expected = head
    cut = weights.matrices[0].replace(words=weights.matrices[0].words[:, 1:])
    for message, call in {
        r"x must be float32 \[4, 3, 36\]": lambda: linear(x[..., 1:], weights),
        "residual must be float32": lambda: linear(x, weights, residual=expected.astype(jnp.bfloat16)),
        r"live must be bool \[4, 3\]; got bool \[12\]": lambda: linear(x, weights, live=np.ones(12, bool)),
        "no kernel reads": lambda: linear(x, weights.replace(matrices=(cut,))),
    }.items():
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(call)


@pytest.mark.parametrize("unit", UNITS, ids=str)
def test_kernels_neither_allocate_nor_raise_nor_take_the_gil(unit):
    code = native.machine_code(unit[0], unit[1:])
    (names,) = [s.data() for s in llvm.ObjectFileRef.from_data(code).sections() if s.name() == b".strtab"]
    assert native.ENTRY.encode() in names
    assert not re.search(rb"\0(Py|NRT_|numba_|.alloc|omp_)", names)


def test_the_handler_reports_a_frame_that_it_does_not_know(head):
    x, weights, _ = head
    target = re.search(r"jaxllm_linear\w+", jax.jit(linear).lower(x, weights).as_text())[0]
    with pytest.raises(Exception, match="call frame is not the one"):
        jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((1,), jnp.float32))(
            x, plan=np.zeros(1, np.int64)
        ).block_until_ready()


def test_a_failed_check_falls_back_to_xla_or_raises_if_the_kernels_were_named(monkeypatch):
    def mismatch():
        raise RuntimeError("call frame")

    monkeypatch.setattr(bridge, "self_check", mismatch)
    monkeypatch.setattr(choice, "_failure", choice._failure.__wrapped__)
    with pytest.warns(UserWarning, match="using XLA.*call frame"):
        assert "linear: xla (the numba kernels failed" in str(jaxllm.load(TINY).backend)
    for name, reason in ("numba", "call frame"), ("pallas", "do not run on a cpu"):
        with pytest.raises(ValueError, match=reason):
            jaxllm.load(TINY, backend=name)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read XLA's header")
def test_the_declared_structs_match_xlas_header():
    lists = {"size": "struct_size", "count": "size"}
    frame = {
        f"{part}_{ours}": f"{part}.{theirs}" for part in ("args", "rets", "attrs") for ours, theirs in lists.items()
    }
    frame |= {part: f"{part}.{part}" for part in ("args", "rets", "attrs")}
    pool = {"schedule": "XLA_FFI_ThreadPool_Schedule", "count_threads": "XLA_FFI_ThreadPool_NumThreads"}
    version = {part: f"api_version.{part}_version" for part in ("major", "minor")}
    declared = {
        "CallFrame": (structs.FRAME, {"extension": "extension_start", "api": "api", "context": "ctx", **frame}),
        "Api": (
            structs.API,
            {"create_error": "XLA_FFI_Error_Create", "destroy_error": "XLA_FFI_Error_Destroy", **pool},
        ),
        "Buffer": (structs.BUFFER, {"data": "data", "dims": "dims"}),
        "Array": (structs.ARRAY, {"size": "size", "data": "data"}),
        "Metadata": (structs.METADATA, {"traits": "traits", **version}),
        "Metadata_Extension": (structs.EXTENSION, {"type": "extension_base.type", "metadata": "metadata"}),
        "Error_Create_Args": (structs.CREATE_ERROR, {"message": "message", "code": "errc"}),
        "Error_Destroy_Args": (structs.DESTROY_ERROR, {"error": "error"}),
        "ThreadPool_Schedule_Args": (structs.SCHEDULE, {"context": "ctx", "task": "task", "data": "data"}),
        "ThreadPool_NumThreads_Args": (structs.COUNT_THREADS, {"context": "ctx", "count": "num_threads"}),
    }
    facts = [
        f"XLA_FFI_API_MAJOR == {structs.VERSION[0]} && XLA_FFI_API_MINOR >= {structs.VERSION[1]}",
        f"XLA_FFI_Extension_Metadata == {structs.METADATA_EXTENSION}",
        f"XLA_FFI_Error_Code_FAILED_PRECONDITION == {structs.FAILED_PRECONDITION}",
    ]
    for name, (struct, fields) in declared.items():
        facts += [f"offsetof(XLA_FFI_{name}, {theirs}) == {struct.offset(ours)}" for ours, theirs in fields.items()]
        facts += [f"XLA_FFI_{name}_STRUCT_SIZE == {struct.size}"] * name.endswith("_Args")
    source = "#include <stddef.h>\n#include <xla/ffi/api/c_api.h>\n" + "".join(f"static_assert({x});" for x in facts)
    subprocess.run(
        ["cc", "-xc++", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-"], input=source.encode(), check=True
    )


@pytest.mark.parametrize("pool", ["absent", "refusing", "in the caller's thread"])
def test_each_task_runs_once_and_errors_are_freed_on_any_pool_that_xlas_header_allows(pool):
    unit, ran, errors, freed = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64), [], [], []

    def read(struct, at):
        return np.frombuffer(ctypes.string_at(at, struct.dtype.itemsize), struct.dtype)[0]

    def fail():
        errors.append(100 + len(errors))
        return errors[-1]

    def count_threads(at, _):
        if pool == "absent":
            return fail()
        ctypes.c_int64.from_address(int(read(structs.COUNT_THREADS, at)["count"])).value = 2
        return 0

    def schedule(at, _):
        if pool == "refusing":
            return fail()
        arguments = read(structs.SCHEDULE, at)
        unit(int(arguments["task"]))(int(arguments["data"]), 0)
        return 0

    def destroy_error(at, _):
        freed.append(read(structs.DESTROY_ERROR, at)["error"])
        return 0

    api, functions = (
        np.zeros(1, structs.API.dtype),
        {f.__name__: unit(f) for f in (count_threads, schedule, destroy_error)},
    )
    for name, function in functions.items():
        api[name] = ctypes.cast(function, ctypes.c_void_p).value
    task = unit(lambda _, index: ran.append(index) or 0)
    call, job = np.array([api.ctypes.data, 0, 2]), np.array([ctypes.cast(task, ctypes.c_void_p).value, 9])
    unit(bridge.parallel.__wrapped__())(call.ctypes.data, job.ctypes.data)
    assert sorted(ran) == list(range(9))
    assert freed == errors and len(errors) == (pool != "in the caller's thread")


def test_the_cache_is_keyed_on_every_source_that_kernels_import(tmp_path, monkeypatch):
    for package in "jaxllm", "kernels_pallas":
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(native, "PACKAGE", tmp_path)
    kernels = list((tmp_path / "jaxllm/ops/cpu/kernels").glob("*.py"))
    imported = {
        name for file in kernels for name in re.findall(r"from ((?:jaxllm|kernels_pallas)\S*)", file.read_text())
    }
    files = {*kernels, *(file for name in imported if (file := tmp_path / f"{name.replace('.', '/')}.py").exists())}
    keys = set()
    for file in files:
        file.write_text(file.read_text() + "\n")
        keys.add(native.fingerprint.__wrapped__())
    assert len(keys) == len(files)


def test_a_damaged_or_unwritable_cache_compiles_afresh(tmp_path, monkeypatch):
    def compile_afresh():
        return native.machine_code.__wrapped__("threads.number", ())

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_afresh()
    (stored,) = tmp_path.rglob("threads.number")
    stored.write_bytes(damaged := stored.read_bytes()[:-100])
    assert len(compile_afresh()) > len(damaged) and stored.read_bytes() != damaged
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))  # A file, so no folder can be made in it.
    assert native.ENTRY.encode() in compile_afresh()


@pytest.mark.parametrize("backend", ["numba", "xla"])
@pytest.mark.parametrize(("kv_cache", "is_burst"), [("bfloat16", True), ("int8", True), ("int8", False)])
def test_a_step_updates_the_cache_in_place(backend, kv_cache, is_burst):
    params = jaxllm.load(TINY, backend=backend, kv_cache=kv_cache).packed
    params = params.replace(layers=params.layers * 8, config=dataclasses.replace(params.config, layers=16))
    cache, state = jaxllm.KVCache.create(params, 2, 4096), step.blank_state(params.backend, params.config, 2)
    inputs = step.StepInputs(
        tokens=np.zeros(2 if is_burst else 8, np.int32),
        packed=step.pack([None, None], [[], []], groups=1, width=64),
        sampling=jaxllm.Sampling.create(2, eos_token_id=2),
    )
    arguments = step.FlatParams.of(params), cache.layers, state, inputs, step.StepKind((FULL,), is_burst)
    memory = step.compiled_step().lower(*arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= cache.nbytes - 64
    # The reference has scores and a block of keys in float32. A copy of the cache would be far more.
    assert memory.temp_size_in_bytes < cache.nbytes / (16 if backend == "numba" else 2)


def test_weights_are_used_where_they_were_packed_and_not_from_the_file(tmp_path, tiny):
    for backend in "numba", "xla":
        folder = shutil.copytree(TINY, tmp_path / backend)
        model = jaxllm.load(folder, backend=backend)
        (folder / "model.safetensors").write_bytes(b"")
        assert (
            jaxllm.generate(model, [1, 9], max_new_tokens=4).tokens
            == jaxllm.generate(tiny, [1, 9], max_new_tokens=4).tokens
        )
    assert tiny.packed.head.matrices[0].words.unsafe_buffer_pointer() % 64 == 0


@pytest.mark.slow
def test_a_warm_start_needs_no_numba_runs_without_the_gil_and_exits_in_the_middle_of_a_call(tiny):
    jaxllm.generate(tiny, [1], max_new_tokens=2)
    python(GENERATE)
    code = """
        import ctypes, sys
        sampling, tokens = jaxllm.Sampling.create(1, eos_token_id=[]), jaxllm.pad([[1]])
        jaxllm.generate_tokens(model.packed, *tokens, sampling, 500).tokens.block_until_ready()
        pending = jaxllm.generate_tokens(model.packed, *tokens, sampling, 500).tokens
        sys.setswitchinterval(1000)  # This thread now keeps the GIL, so a kernel that wanted it would never finish.
        while not pending.is_ready():
            ctypes.PyDLL(None).usleep(1000)
        print("numba" in sys.modules)
        jaxllm.generate_tokens(model.packed, *tokens, sampling, 500)
    """
    python(GENERATE + textwrap.dedent(code))
    assert python(GENERATE + textwrap.dedent(code)) == "False\n"


@pytest.mark.slow
def test_two_processes_share_the_cores():
    code = GENERATE + "print(jaxllm.generate(model, [[1], [2]], min_new_tokens=900, max_new_tokens=900)[0].tokens)"
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(python, [code] * 2)
    assert first == second


@pytest.mark.slow
@pytest.mark.skipif(not host.has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize(
    ("cpu", "features", "tests"),
    [("haswell", "+avx2,+fma,+f16c,+sse2", ""), ("ivybridge", "+avx,+f16c,+sse2", "every_form")],
)
def test_narrower_vectors_give_the_same_results(cpu, features, tests):
    """Without AVX2 the dot products are the plain arithmetic that other architectures get."""
    code = f"import pytest; raise SystemExit(pytest.main(['-n0', 'tests/test_ops.py', '-k', {tests!r}]))"
    assert " passed" in python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)


@pytest.mark.slow
def test_the_kernels_compile_for_aarch64():
    code = f"""
        import llvmlite.binding as llvm
        from jaxllm.ops.cpu import host, native
        host.has = lambda feature: False
        llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1")
        for name, *options in {UNITS}:
            module = native.compile_unit(name, tuple(options))
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            print(machine.emit_object(module)[18])
    """
    assert python(code).split() == ["183"] * len(UNITS)  # The ELF header's number for AArch64.
