"""The weights that every engine runs: a real checkpoint, or a random one in a well-known shape."""

import hashlib
import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from jaxllm.folders import cache_folder

CACHE = cache_folder("benchmarks")
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {  # Family, SIZES, HEADS, and whether the head is tied.
    "llama-3.2-1b": ("llama", (128_256, 2048, 8192, 16), (32, 8, 64), True),
    "qwen3-0.6b": ("qwen3", (151_936, 1024, 3072, 28), (16, 8, 128), True),
    "7b": ("llama", (49_152, 4096, 14_336, 32), (32, 8, 128), False),  # Mistral-7B's layers.
}


def locate(model):
    """The model's Hugging Face folder, and the folder for files that are made from it."""
    if (shape := model.lower()) in SHAPES:
        folder = CACHE / shape / "hf"
        if not folder.exists():
            write_random(shape, folder.with_suffix(".partial")).rename(folder)
        return folder, folder.parent
    if (folder := Path(model).resolve()).is_dir():  # Its weights may have changed since the last run.
        stamp = [(str(file), file.stat().st_mtime_ns) for file in sorted(folder.iterdir())]
        return folder, CACHE / f"{folder.name}-{hashlib.sha256(repr(stamp).encode()).hexdigest()[:8]}"
    folder = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"], ignore_patterns="*/*")
    return Path(folder), CACHE / model.replace("/", "--")


def write_random(shape, folder):
    """Speed does not depend on the values. The tokenizer is the default model's, filled up to the vocabulary."""
    import torch
    import transformers

    family, sizes, heads, tied = SHAPES[shape]
    config = transformers.AutoConfig.for_model(
        family,
        **dict(zip(SIZES + HEADS, sizes + heads, strict=True)),
        tie_word_embeddings=tied,
        max_position_embeddings=32_768,
        bos_token_id=1,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    donor, _ = locate(DEFAULT)
    definition = json.loads((donor / "tokenizer.json").read_text(encoding="utf-8"))
    vocab = definition["model"]["vocab"]
    vocab |= {f"spare{i}": i for i in range(len(vocab), config.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    shutil.copyfile(donor / "tokenizer_config.json", folder / "tokenizer_config.json")
    return folder
