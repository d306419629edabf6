"""GPT-2."""

from jaxllm.config import Config
from jaxllm.formats.families.family import ACTIVATIONS, Family
from jaxllm.formats.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields


def _gpt2(fields: Fields) -> Config:
    fields.forbid("scale_attn_by_inverse_layer_idx", "add_cross_attention")
    # transformers takes the usual names too, and they win.
    width = fields.size("hidden_size", fields.size("n_embd", 768))
    heads = fields.size("num_attention_heads", fields.size("n_head", 12))
    if width % heads or width // heads > MAX_HEAD_DIM:
        fields.refuse("n_head", f"a number that divides its width of {width} into heads of at most {MAX_HEAD_DIM}")
    return Config(
        vocab=fields.size("vocab_size", 50257),
        width=width,
        hidden=fields.size("n_inner", 4 * width),
        layers=fields.size("num_hidden_layers", fields.size("n_layer", 12, high=MAX_LAYERS), high=MAX_LAYERS),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        context=fields.size("max_position_embeddings", fields.size("n_positions", 1024)),
        positions="learned",
        tied_head=fields.flag("tie_word_embeddings"),
        biases=("qkv", "attention_out", "ffn", "norm"),
        norm="layer",
        norm_epsilon=fields.number("layer_norm_epsilon", 1e-5, low=0),
        query_scale=None if fields.flag("scale_attn_weights", True) else 1.0,
        activation=fields.choice("activation_function", ACTIVATIONS),
        gated=False,
    )


GPT2 = Family(
    "GPT2LMHeadModel",
    {"activation_function": "gelu_new", "tie_word_embeddings": True, "eos_token_id": 50256},
    _gpt2,
    {
        "embedding": "wte",
        "positions": "wpe",
        "attention_norm": "h.{layer}.ln_1",
        **dict.fromkeys(["q", "k", "v"], "h.{layer}.attn.c_attn"),
        "out": "h.{layer}.attn.c_proj",
        "ffn_norm": "h.{layer}.ln_2",
        "up": "h.{layer}.mlp.c_fc",
        "down": "h.{layer}.mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    prefix="transformer.",
    transposed=True,
)
