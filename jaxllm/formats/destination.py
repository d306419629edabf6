"""Where a model may be saved."""

from os import PathLike
from pathlib import Path

from jaxllm.formats.open import local_path

# Each of these says that the name is one file of some format. Other dots are free, as in "qwen2.5" or "step.ckpt".
_MODEL_FILES = ".gguf .ggml .safetensors .bin .pt .pth .onnx .tflite .keras .h5 .msgpack .npy .npz .pkl .pickle .json"
_ARCHIVES = ".zip .tar .tgz .gz .bz2 .xz .zst"
FILE_SUFFIXES = frozenset([*_MODEL_FILES.split(), *_ARCHIVES.split()])


def checked_destination(name: str | PathLike) -> Path:
    """The folder to save in. A name that promises a format which is not written is refused."""
    folder = local_path(name)
    if folder.suffix.lower() in FILE_SUFFIXES:
        raise ValueError(
            f"{name} names a {folder.suffix} file, but a model is saved as a folder, in the format 'orbax' or 'hf' "
            f"(safetensors, for transformers). Name a new or empty folder, such as {folder.stem!r}."
        )
    return folder
