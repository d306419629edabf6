"""The weights that every engine runs: a real checkpoint, or a random one in a well-known shape."""

import hashlib
import json
from pathlib import Path

from huggingface_hub import snapshot_download

from jaxllm.folders import cache_folder

CACHE = cache_folder("benchmarks")
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
GEMMA_E2B = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
LFM_350M = {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_auto_adjust_ff_dim": False}
SHAPES = {  # Family, SIZES, HEADS, and other settings. The head is tied unless they say otherwise.
    "llama-3.2-1b": ("llama", (128_256, 2048, 8192, 16), (32, 8, 64), {}),
    "qwen3-0.6b": ("qwen3", (151_936, 1024, 3072, 28), (16, 8, 128), {}),
    "7b": ("llama", (49_152, 4096, 14_336, 32), (32, 8, 128), {"tie_word_embeddings": False}),  # Mistral-7B's layers.
    "qwen3.5-0.8b": ("qwen3_5_text", (248_320, 1024, 3584, 24), (8, 2, 256), {"linear_num_value_heads": 16}),
    "gemma-4-e2b": ("gemma4_text", (262_144, 1536, 6144, 35), (8, 1, 256), GEMMA_E2B),
    "lfm2-350m": ("lfm2", (65_536, 1024, 4608, 16), (16, 8, 64), LFM_350M),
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

    family, sizes, heads, others = SHAPES[shape]
    settings = {"tie_word_embeddings": True, "max_position_embeddings": 32_768, "bos_token_id": 1, "eos_token_id": 2}
    settings |= dict(zip(SIZES + HEADS, sizes + heads, strict=True)) | others
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    donor, _ = locate(DEFAULT)
    definition = json.loads((donor / "tokenizer.json").read_text(encoding="utf-8"))
    vocab = definition["model"]["vocab"]
    vocab |= {f"spare{i}": i for i in range(len(vocab), config.vocab_size)}
    if family == "gemma4_text":  # llama.cpp's converter takes only a tokenizer that falls back to bytes.
        vocab = definition["model"]["vocab"] = {
            token: id_ for token, id_ in vocab.items() if id_ < config.vocab_size - 256
        }
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        definition["model"]["byte_fallback"] = True
        definition["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = json.loads((donor / "tokenizer_config.json").read_text(encoding="utf-8"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder
