"""Write a Hugging Face folder as GGUF, with llama.cpp's own converter and quantiser.

llama-cpp-python does not install the converter, so LLAMA_CPP_DIR must name a copy of llama.cpp's source.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import llamacpp

FLOATS = ("f32", "f16", "bf16")


def gguf_file(folder, kind, cache):
    """The model in `folder` as a file of this kind, such as "bf16" or "Q4_K_M". It is written once, into `cache`."""
    path = cache / f"{kind}.gguf"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if kind in FLOATS:
            write_gguf(folder, partial, kind)
        else:
            # To write Gemma 4's table as bfloat16, the converter takes several float32 copies of it.
            floats = "f16" if _model_type(folder).startswith("gemma4") else "bf16"
            llamacpp.quantize(gguf_file(folder, floats, cache), partial, kind)
        partial.rename(path)
    return path


def converter():
    script = Path(os.environ.get("LLAMA_CPP_DIR", ""), "convert_hf_to_gguf.py").resolve()
    if not script.is_file():
        raise SystemExit("Set LLAMA_CPP_DIR to llama.cpp's source, whose convert_hf_to_gguf.py writes the GGUF files.")
    return script


def write_gguf(folder, path, kind):
    command = [sys.executable, converter(), folder, "--outfile", path, "--outtype", kind]
    if _model_type(folder).startswith(("qwen3_5", "qwen3_next", "qwen4")):
        command.append("--no-mtp")  # transformers saves no prediction head.
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"llama.cpp could not convert {folder}:\n{result.stderr[-2000:]}")


def _model_type(folder):
    return json.loads(Path(folder, "config.json").read_text())["model_type"]
