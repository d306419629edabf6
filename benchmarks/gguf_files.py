"""Write a Hugging Face folder as GGUF, with llama.cpp's conventions and llama.cpp's own quantiser."""

import json
import re
from collections import defaultdict

import gguf
import torch
import transformers
from gguf import GGMLQuantizationType, TokenType
from safetensors import safe_open

from benchmarks import llamacpp

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}  # Where the names differ.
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
            llamacpp.quantize(gguf_file(folder, "bf16", cache), partial, kind)
        partial.rename(path)
    return path


def write_gguf(folder, path, kind):
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
    add_sizes(writer, config)
    if architecture != "gpt2":
        add_rope(writer, config)
    add_tokenizer(writer, folder, config)
    for name, tensor in tensors(folder, config, architecture):
        exact = tensor.ndim == 1 or "ffn_gate_inp" in name or "position_embd" in name
        stored = GGMLQuantizationType["F32" if exact else kind.upper()]
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def add_sizes(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_head_count(config.num_attention_heads)
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    optional = {
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "layer_norm_epsilon": writer.add_layer_norm_eps,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "sliding_window": writer.add_sliding_window,
    }
    for key, add in optional.items():
        if value := getattr(config, key, None):
            add(value)


def add_rope(writer, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, dims = rope["rope_type"], int(head_dim(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(dims)
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    elif kind != "default":
        frequencies, scale = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind](config, "cpu")
        if kind == "longrope":
            writer.add_rope_scaling_attn_factors(scale)
            factors = {f"rope_factors_{span}": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")}
        else:
            factors = {"rope_freqs": rope["rope_theta"] ** (-torch.arange(0, dims, 2) / dims) / frequencies}
        for name, values in factors.items():
            writer.add_tensor(f"{name}.weight", values.float().numpy())


def tensors(folder, config, architecture):
    """Each tensor in float32, under llama.cpp's name and in its layout."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    sources = defaultdict(dict)  # A layer's experts are stacked into one tensor.
    for path in sorted(folder.glob("*.safetensors")):
        file = safe_open(path, "pt")
        for key in file.keys():  # noqa: SIM118
            expert = re.search(r"experts\.(\d+)", key)
            sources[re.sub(r"experts\.\d+", "experts", key)][int(expert[1]) if expert else None] = (file, key)
    for source, parts in sources.items():
        if source.endswith((".attn.bias", ".attn.masked_bias", ".inv_freq")):
            continue
        name = names.get_name(source, (".weight", ".bias")) or names.get_name(f"transformer.{source}", (".weight",))
        loaded = [file.get_tensor(key).float() for _, (file, key) in sorted(parts.items())]
        tensor = loaded[0] if None in parts else torch.stack(loaded)
        if architecture == "gpt2" and ".c_" in source:
            tensor = tensor.t()
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):  # Neighbours turn together.
            tensor = tensor.unflatten(0, (-1, 2, head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        yield name, tensor


def add_tokenizer(writer, folder, config):
    definition = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    model = definition["model"]
    tokens, types = [f"[PAD{i}]" for i in range(config.vocab_size)], [TokenType.UNUSED] * config.vocab_size
    for token, i in model["vocab"].items():
        tokens[i], types[i] = token, TokenType.BYTE if re.fullmatch("<0x..>", token) else TokenType.NORMAL
    for token in definition["added_tokens"]:
        i = token["id"]
        tokens[i], types[i] = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    splitting = json.dumps([definition["normalizer"], definition["pre_tokenizer"]])
    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(i) for i in range(len(tokens))])  # SentencePiece numbers pieces by score.
        writer.add_add_space_prefix(bool(re.search('"Prepend"|"first"|"always"', splitting)))
    else:
        marks = {"Digits": "smollm", "{1,3}": "llama-bpe", '"Split"': "qwen2", "ByteLevel": "gpt-2"}
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(next(name for mark, name in marks.items() if mark in splitting))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=not model.get("byte_fallback")).add_to_gguf(writer, quiet=True)
