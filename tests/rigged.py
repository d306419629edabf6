"""A one-layer Llama whose weights are set by hand, so that a word in the prompt makes it recite a reply.

Attention is uniform, and tells every position which cue words have come. Each unit of the gated feed-forward
multiplies one cue by one token, and writes the token that follows it in that cue's script.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END, TURN = "<|im_end|>", "<|im_start|>"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CONTROLS = [END, TURN, "[TOOL_CALLS]", "[ARGS]", "[INST]", "[/INST]"]
PROMPT_ENDS = ["\n", "[/INST]"]

THINKS_OF_CALLING = ["<think>", "I need", " the weather.", "</think>"]
OPEN_CALL = ["<tool_call>", '\n{"name": "weather", ', '"arguments": {"city"', ': "Zü']
CALL = [*OPEN_CALL, 'rich"}}\n', "</tool_call>"]
SECOND_CALL = ['\n<tool_call>\n{"name": "now", ', '"arguments": {}}\n</tool_call>']
# By cue. A script has each token once. Where a prompt has several cues, the last in this table wins.
SCRIPTS = {
    "sum": ["<think>", "Two and", " two. STOP", " there.", "</think>", "It is", " 4. STOP", " Done."],
    "rehearse": ["<think>", "I could write ", *CALL, " but I will not.", "</think>", "No need."],
    "umbrella": [*THINKS_OF_CALLING, *CALL],
    "both": [*THINKS_OF_CALLING, "On it.", *CALL, *SECOND_CALL],
    "disobey": [*THINKS_OF_CALLING, *OPEN_CALL[:-1], ': "Paris"', ', "days": 3}}\n', "</tool_call>"],
    "opened": ["A city", " is wanted.", "</think>", '{"city"', ': "Oslo"}'],
    "place": ["<think>", "A city", " is wanted.", "</think>", '{"city"', ': "Oslo"}'],
    "coder": ["<tool_call>", "\n<function=weather>", "\n<parameter=city>\nZü", "rich\n</parameter>"],
    "mistral": ["[TOOL_CALLS]", '[{"name": "weather", ', '"arguments": {"city"', ': "Zü', 'rich"}}]'],
    "fox": ["A red", " fox ", b"\xf0", b"\x9f", b"\xa6", b"\x8a"],
    "drizzle": ["<think>", "That is", " wet.", "</think>", "Take", " a coat."],
    "sleet": ["Take", " boots."],
}
SCRIPTS["coder"] += ["\n</function>\n", "</tool_call>"]

_CHATML = """
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.role == "tool" %}<tool_response>{{ message.content }}</tool_response>
{%- else %}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls %}CALL{% endfor %}
{%- endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_JSON_CALL = """<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>"""
_XML_CALL = """<tool_call>
<function={{ call.function.name }}>
{% for name, value in call.function.arguments.items() %}<parameter={{ name }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>"""
_EFFORT = "{% if reasoning_effort %}Effort: {{ reasoning_effort }}.{% endif %}{{ verbosity }}"
TEMPLATES = {
    "hermes": _EFFORT + _CHATML.replace("CALL", _JSON_CALL),
    "opened": _CHATML.replace("CALL", _JSON_CALL) + "{% if add_generation_prompt %}<think>\n{% endif %}",
    "coder": _CHATML.replace("CALL", _XML_CALL),
    "unknown": _CHATML.replace("CALL", "Please run {{ call.function.name }} on {{ call.function.arguments }}!"),
    "mistral": """
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for message in messages %}
{%- if message.tool_calls %}[TOOL_CALLS][
{%- for call in message.tool_calls %}
{%- if call.id | length != 9 or not call.id.isalnum() %}{{ raise_exception("a bad id") }}{% endif -%}
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}, "id": "{{ call.id }}"}
{%- if not loop.last %}, {% endif %}
{%- endfor %}]<|im_end|>
{%- elif message.role == "assistant" %}{{ message.content }}<|im_end|>
{%- else %}[INST]{{ message.content }}[/INST]
{%- endif %}
{%- endfor %}""",
}


def write(folder):
    """A Hugging Face folder, with the template "hermes"."""
    tokenizer = _tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": END, "chat_template": TEMPLATES["hermes"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tensors = _weights(tokenizer)
    save_file(tensors, folder / "model.safetensors")
    hidden, width = tensors["model.layers.0.mlp.up_proj.weight"].shape
    config = {
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.token_to_id(END),
        "bos_token_id": None,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _spelled(token):
    """As a byte-level vocabulary has it."""
    if isinstance(token, bytes):  # Each of these is the first byte of the fox, or one of its last three.
        return _spelled("🦊")["🦊".encode().index(token)]
    ((spelling, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(token)
    return spelling


def _tokenizer():
    """It has no merges, so text becomes bytes, except for the words that are whole tokens."""
    phrases = [token for script in SCRIPTS.values() for token in script if token not in (*MARKERS, *CONTROLS)]
    cues = [space + cue for cue in SCRIPTS for space in ("", " ")]
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map(_spelled, [*phrases, *cues])])
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return tokenizer


def _weights(tokenizer):
    """The residual stream holds a constant, the cues that have come, the present token and the next."""

    def id_of(token):
        return tokenizer.token_to_id(_spelled(token))

    steps = [
        (cue, id_of(token), id_of(following))
        for cue, script in enumerate(SCRIPTS.values())
        for token, following in [
            *((end, script[0]) for end in PROMPT_ENDS),
            *zip(script, [*script[1:], END], strict=True),
        ]
    ]
    known = sorted({token for _, *pair in steps for token in pair})
    is_cue = np.arange(len(SCRIPTS)) + 1
    has_come = is_cue + len(SCRIPTS)
    present = {token: has_come[-1] + 1 + index for index, token in enumerate(known)}
    upcoming = {token: place + len(known) for token, place in present.items()}
    width, hidden = (-(-size // 32) * 32 for size in (max(upcoming.values()) + 1, len(steps)))

    embedding, head = np.zeros((2, tokenizer.get_vocab_size(), width), np.float32)
    query, key, value = np.zeros((3, 32, width), np.float32)
    output = np.zeros((width, 32), np.float32)
    gate, up = np.zeros((2, hidden, width), np.float32)
    down = np.zeros((width, hidden), np.float32)
    embedding[:, 0] = 1
    head[id_of(END), 0] = 1e3  # Off its script, the model ends the reply as soon as it may.
    for token in known:
        embedding[token, present[token]] = 1
        head[token, upcoming[token]] = 50
    for index, cue in enumerate(SCRIPTS):
        embedding[[id_of(cue), id_of(f" {cue}")], is_cue[index]] = 1
        value[index, is_cue[index]] = 100
        output[has_come[index], index] = 1
    for unit, (cue, token, following) in enumerate(steps):
        gate[unit, has_come[cue]] = 100
        gate[unit, has_come[cue + 1 :]] = -1e4
        up[unit, present[token]] = 1
        down[upcoming[following], unit] = 1e6

    norm = np.full(width, width**-0.5, np.float32)
    layer = {"input_layernorm": norm, "post_attention_layernorm": norm}
    layer |= {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": value, "self_attn.o_proj": output}
    layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down}
    tensors = {"model.embed_tokens": embedding, "model.norm": norm, "lm_head": head}
    tensors |= {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    return {f"{name}.weight": tensor.copy() for name, tensor in tensors.items()}
