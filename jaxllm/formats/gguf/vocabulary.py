"""A GGUF file's vocabulary, rebuilt as the `tokenizer.json` that it came from."""

import json
from typing import Any

from gguf import TokenType

from jaxllm.formats.gguf.header import Header
from jaxllm.text.split_patterns import DEEPSEEK_V3, GPT2, GPT4O, LLAMA3, QWEN2, QWEN3_5, TEKKEN
from jaxllm.text.tokenizer import Tokenizer

# The patterns that cut a text, in turn, before byte pairs are merged.
PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt"), (GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "codeshell", "command-r"), (r"\p{N}", GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe", "lfm2", "glm4"), (LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), (QWEN2,)),
    **dict.fromkeys(("tekken", "pixtral"), (TEKKEN,)),
    "gpt-4o": (GPT4O,),
    "qwen35": (QWEN3_5,),
    "deepseek-v3": DEEPSEEK_V3,
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
}
WITH_BOS = ("llama-bpe", "llama3", "llama-v3", "tekken", "pixtral", "lfm2")  # Unless the file says otherwise.
WHOLE_WORDS = (*WITH_BOS, "glm4")  # These take a word that is a token as it is, without merging.
# So do these, whose vocabularies come from tiktoken. Their pre-tokenizers' names do not say so.
WHOLE_WORD_ARCHITECTURES = ("smollm3", "gpt-oss")
COMPOSED = ("qwen2", "deepseek-r1-qwen", "qwen35")  # Trained on text in NFC.
UNNAMED = {"gpt2": "gpt-2", "qwen2": "qwen2"}  # Old files name no pre-tokenizer, but these families have only one.

# A file records one end token where a model may have several, so the others are known by their text.
END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
END_TOKENS |= {"<end_of_turn>", "<eos>", "<EOT>", "<｜end▁of▁sentence｜>"}
# These families have end tokens of their own, and each is known by one token that no other has.
FAMILY_END_TOKENS = {
    "<|return|>": {"<|return|>", "<|call|>", "<|endoftext|>"},  # gpt-oss, whose <|end|> ends a message inside a reply.
    "<turn|>": {"<eos>", "<turn|>", "<|tool_response>"},  # Gemma 4
    "[gMASK]": {"<|endoftext|>", "<|user|>", "<|observation|>"},  # GLM
}
CONTROL_TOKENS = END_TOKENS | {"<start_of_turn>", "<|im_start|>"}  # Old files mark some of these as plain text.
# The converter marks these special tokens of Gemma 4 as plain text, so that llama.cpp prints them.
CONTROL_TOKENS |= {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}
CONTROL_TOKENS |= {"<|tool_response>", "<tool_response|>"}
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def read_tokenizer(header: Header) -> Tokenizer | None:
    model = header.get("tokenizer.ggml.model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its tokenizer, {model!r:.40}, is not supported; load the model's safetensors instead")
    tokens, types = _tokens(header)
    vocab = {token: index for index, token in enumerate(tokens)}
    if len(vocab) < len(tokens):
        raise ValueError("its vocabulary has one token twice; convert the model again")

    ids = ({"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}) | _named_ids(header, *ROLES)
    settings: dict[str, Any] = {ROLES[role]: tokens[index] for role, index in ids.items() if 0 <= index < len(tokens)}
    if model == "gpt2":
        definition = _byte_level(header, vocab)
        add_bos = header.get("tokenizer.ggml.pre", str, None) in WITH_BOS
    else:
        merges = header.items("tokenizer.ggml.merges", str) if model == "gemma4" else _merges(header, vocab, types)
        definition = _sentencepiece(header, vocab, merges, settings.get("unk_token"), has_prefix=model == "llama")
        add_bos = True
    # Gemma 4 needs BOS, and its first files wrongly leave it off. llama.cpp overrules them too.
    settings["add_bos_token"] = header.get("tokenizer.ggml.add_bos_token", bool, add_bos) or model == "gemma4"
    settings["add_eos_token"] = header.get("tokenizer.ggml.add_eos_token", bool, False)
    settings["chat_template"] = _templates(header)
    definition["added_tokens"] = _added_tokens(header, tokens, types)
    try:
        return Tokenizer(json.dumps(definition), settings)
    except ValueError as error:
        raise ValueError(f"its tokenizer is malformed, {str(error.__cause__)!r:.120}; get a fresh copy") from None


def end_ids(header: Header) -> list[int]:
    ids = list(_named_ids(header, "eos", "eot", "eom").values())
    tokens = header.items("tokenizer.ggml.tokens", str, [])
    ends = next((own for mark, own in FAMILY_END_TOKENS.items() if mark in tokens), END_TOKENS)
    ids += [index for index, token in enumerate(tokens) if token in ends]
    return list(dict.fromkeys(ids))


def _named_ids(header: Header, *roles: str) -> dict[str, int]:
    """Some converters write -1, as any integer type, for a token that the model lacks."""
    ids = {role: header.get(f"tokenizer.ggml.{role}_token_id", int, -1) for role in roles}
    return {role: index for role, index in ids.items() if 0 <= index < 2**32 - 1}


def _tokens(header: Header) -> tuple[list[str], list[int]]:
    """Without the fillers that stand for the head's spare rows."""
    tokens = [token or f"[EMPTY{i}]" for i, token in enumerate(header.items("tokenizer.ggml.tokens", str))]
    types = _per_token(header, "token_type", int, len(tokens), TokenType.NORMAL)
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    return tokens, types[: len(tokens)]


def _per_token(header: Header, name: str, kind: type, count: int, default: Any) -> list[Any]:
    values = header.items(f"tokenizer.ggml.{name}", kind, [default] * count)
    if len(values) < count:
        raise ValueError(f"tokenizer.ggml.{name} has {len(values)} entries for {count} tokens; get a fresh copy")
    return values


def _added_tokens(header: Header, tokens: list[str], types: list[int]) -> list[dict[str, Any]]:
    # Phi-3's markers swallow the white space after them. GGUF has no field for that.
    phi3 = "phi3" in header.get("general.name", str, "").lower().replace("-", "").replace(" ", "")
    added, controls, whole = [], (TokenType.CONTROL, TokenType.UNKNOWN), TokenType.USER_DEFINED
    for index, (token, kind) in enumerate(zip(tokens, types, strict=True)):
        special = kind in controls or token in CONTROL_TOKENS
        if special or kind == whole:
            rstrip = phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            flags = dict(special=special, rstrip=rstrip, lstrip=False, single_word=False, normalized=False)
            added.append({"id": index, "content": token, **flags})
    return added


def _templates(header: Header) -> str | list[dict[str, str]] | None:
    key = "tokenizer.chat_template"
    named = {name[len(key) + 1 :]: header.get(name, str) for name in header.metadata if name.startswith(f"{key}.")}
    default = header.get(key, str, None)
    if not named:
        return default
    return [{"name": name, "template": text} for name, text in ({"default": default} | named).items() if text]


def _byte_level(header: Header, vocab: dict[str, int]) -> dict[str, Any]:
    architecture = header.get("general.architecture", str)
    name = header.get("tokenizer.ggml.pre", str, UNNAMED.get(architecture))
    if name not in PRE_TOKENIZERS:
        problem = f"its pre-tokenizer, {name!r:.40}, is not supported" if name else "it names no pre-tokenizer"
        raise ValueError(f"{problem}; load the safetensors, or a file with one of {', '.join(PRE_TOKENIZERS)}")
    splits = [dict(type="Split", pattern={"Regex": p}, behavior="Isolated", invert=False) for p in PRE_TOKENIZERS[name]]
    to_bytes = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)
    merges = header.items("tokenizer.ggml.merges", str)
    if (scheme := header.get(PREPEND_SCHEME, str, "never")) != "never":
        raise ValueError(f"its {PREPEND_SCHEME} is {scheme!r:.40} in a byte-level tokenizer; load the safetensors")
    composed = header.get("tokenizer.ggml.normalizer.nfc", bool, name in COMPOSED)
    takes_whole_words = name in WHOLE_WORDS or architecture in WHOLE_WORD_ARCHITECTURES
    return {
        "normalizer": {"type": "NFC"} if composed else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": dict(type="BPE", vocab=vocab, merges=merges, ignore_merges=takes_whole_words),
        "decoder": to_bytes,
    }


def _sentencepiece(
    header: Header, vocab: dict[str, int], merges: list[Any], unknown: str | None, has_prefix: bool
) -> dict[str, Any]:
    model = dict(type="BPE", vocab=vocab, merges=merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    # Many files name no scheme. transformers gives those of this architecture "first".
    scheme = header.get(PREPEND_SCHEME, str, "first" if header.get("general.architecture", str) == "llama" else None)
    if scheme not in (None, "first", "always", "never"):
        raise ValueError(f"its {PREPEND_SCHEME} is {scheme!r:.40}, not first, always or never; get a fresh copy")
    if not has_prefix or not header.get("tokenizer.ggml.add_space_prefix", bool, True):
        scheme = "never"

    decoders: list[Any] = [dict(type="Replace", pattern={"String": "▁"}, content=" ")]
    decoders += [dict(type="ByteFallback"), dict(type="Fuse")]
    if scheme != "never":
        decoders.append(dict(type="Strip", content=" ", start=1, stop=0))
    definition = {"model": model, "decoder": {"type": "Sequence", "decoders": decoders}}
    if scheme is not None:
        metaspace = dict(type="Metaspace", replacement="▁", prepend_scheme=scheme, split=False)
        return definition | {"pre_tokenizer": metaspace}
    # As in Phi-3, a space comes before each stretch of text between special tokens, even one that starts with a space.
    normalizers = [dict(type="Prepend", prepend="▁"), dict(type="Replace", pattern={"String": " "}, content="▁")]
    return definition | {"normalizer": {"type": "Sequence", "normalizers": normalizers}}


def _merges(header: Header, vocab: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scored piece, so every cut of a piece is a merge."""
    normal = TokenType.NORMAL
    pieces = {piece: index for piece, index in vocab.items() if types[index] == normal}
    scores = _per_token(header, "scores", float, len(vocab), 0.0)
    if len({scores[index] for index in pieces.values()}) == 1:
        # A folder without tokenizer.model is converted with one score for all. SentencePiece numbers its pieces
        # from the best score down, except that Llama's and Mistral's runs of spaces are merged last.
        scores = [-index if piece.strip("▁") else -len(vocab) for piece, index in vocab.items()]
    cuts = [
        (-scores[index], -cut, -len(piece), piece[:cut], piece[cut:])  # On a tie, a run grows from its left end.
        for piece, index in pieces.items()
        if len(piece) <= 512  # SentencePiece's own limit.
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    return [(left, right) for *_, left, right in sorted(cuts)]
