"""The tokenizer files other than `tokenizer.json`, each converted as transformers converts it."""

import base64
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from jaxllm.formats.fields import read_bytes, read_json, read_text
from jaxllm.text.split_patterns import LLAMA3
from jaxllm.text.tokenizer import BYTE_OF
from jaxllm.text.tokenizer_classes import (
    CLASSES,
    GENERIC,
    Backend,
    Settings,
    sentencepiece_decoder,
    split_to_bytes,
    token_text,
)
from jaxllm.text.tokenizer_config import listed_tokens, lists_special_tokens

MAX_PIECE = 512  # Characters in a token that merges can make. It is SentencePiece's own limit.
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ [0-9]+\r?\n")


class Converted(NamedTuple):
    backend: Backend
    settings: dict[str, Any]  # Those of tokenizer_config.json, with what the file adds.


def vocabulary_file(folder: Path) -> Path | None:
    """The file that holds the vocabulary in a folder with no tokenizer.json."""
    names = ["vocab.json"] if (folder / "merges.txt").is_file() else []
    names += ["tekken.json", "tokenizer.model"]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def convert(file: Path, settings: dict[str, Any]) -> Converted:
    try:
        if file.name == "vocab.json":
            return _vocab_and_merges(file, settings)
        if file.name == "tekken.json":
            return _tekken(read_json(file), settings)
        content = read_bytes(file)
        return _tiktoken(content, settings) if _TIKTOKEN_LINE.match(content) else _sentencepiece(content, settings)
    except Exception as error:  # `tokenizers` raises a bare Exception.
        cure = "Add the model's tokenizer.json, or remove this file and give token ids."
        raise ValueError(f"{file} cannot be read ({str(error)!r:.200}). {cure}") from error


def _vocab_and_merges(file: Path, settings: dict[str, Any]) -> Converted:
    if settings["tokenizer_class"] not in CLASSES:
        raise ValueError("it needs a tokenizer_class, such as GPT2Tokenizer, to say how text is split")
    lines = read_text(file.with_name("merges.txt")).split("\n")
    merges: Any = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    return Converted(tokenizers.Tokenizer(models.BPE(read_json(file), merges)), settings)


def _splits(vocab: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Each pair of tokens that spell another. These formats store no merges, since every such pair is one."""
    for token in vocab:
        for at in range(1, len(token) if len(token) <= MAX_PIECE else 0):
            if token[:at] in vocab and token[at:] in vocab:
                yield token[:at], token[at:]


def _tiktoken(content: bytes, settings: dict[str, Any]) -> Converted:
    lines = (line.split() for line in content.splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    declared = {int(index): token_text(token) for index, token in settings.get("added_tokens_decoder", {}).items()}
    ids = range(len(ranks), min(max(declared, default=0) + 1, 2 * len(ranks)))
    special = {declared.get(index, f"<|reserved_token_{index}|>"): index for index in ids}
    for text in map(token_text, listed_tokens(settings)):
        special.setdefault(text, len(ranks) + len(special))
    return _byte_level(ranks, special, LLAMA3, settings)


def _tekken(content: dict[str, Any], settings: dict[str, Any]) -> Converted:
    """The special tokens have the first ids."""
    if "special_tokens" not in content:
        raise ValueError("it is of an early version, which does not name its special tokens")
    config = content["config"]
    names = {token["rank"]: token["token_str"] for token in content["special_tokens"]}
    count = min(config.get("default_num_special_tokens", len(names)), len(content["vocab"]))
    special = {names.get(index, f"<SPECIAL_{index}>"): index for index in range(count)}
    used = content["vocab"][: config["default_vocab_size"] - count]
    ranks = {base64.b64decode(token["token_bytes"]): index for index, token in enumerate(used, count)}
    return _byte_level(ranks, special, config["pattern"], settings)


def _byte_level(ranks: dict[bytes, int], special: dict[str, int], pattern: str, settings: dict[str, Any]) -> Converted:
    spelling = {byte: character for character, byte in BYTE_OF.items()}
    vocab = {token.decode("latin-1").translate(spelling): rank for token, rank in ranks.items()}
    merges = sorted(_splits(vocab), key=lambda pair: (vocab["".join(pair)], vocab[pair[0]]))
    backend: Backend = tokenizers.Tokenizer(models.BPE(vocab | special, merges, ignore_merges=True))
    backend.pre_tokenizer = split_to_bytes(pattern)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return Converted(backend, settings | {"tokenizer_class": GENERIC})


def _sentencepiece(content: bytes, settings: dict[str, Any]) -> Converted:
    from sentencepiece import sentencepiece_model_pb2

    proto = vars(sentencepiece_model_pb2)["ModelProto"].FromString(content)
    if not proto.HasField("normalizer_spec"):  # It comes after the pieces.
        raise ValueError("it is cut short")
    kind = proto.SentencePiece
    declared = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    vocab = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    if settings["tokenizer_class"] in CLASSES:
        merges = sorted(_splits(vocab), key=lambda pair: (vocab["".join(pair)], len(pair[0])))
        backend, whole = tokenizers.Tokenizer(models.BPE(vocab, merges)), (kind.CONTROL, kind.USER_DEFINED)
    else:
        backend, whole = _sentencepiece_pipeline(proto, _renamed(vocab, declared), settings), (kind.CONTROL,)
        if proto.normalizer_spec.add_dummy_prefix:
            declared = {index: token | {"normalized": False} for index, token in declared.items()}
        spec = proto.trainer_spec
        names = {f"{name}_token": name for name in ("bos", "eos", "unk") if getattr(spec, f"{name}_id") >= 0}
        settings = {key: getattr(spec, f"{name}_piece") for key, name in names.items()} | settings
    added = {
        index: {"content": piece.piece, "normalized": False, "special": piece.type == kind.CONTROL}
        for index, piece in enumerate(proto.pieces)
        if piece.type in whole and not lists_special_tokens(settings)
    }
    return Converted(backend, settings | {"added_tokens_decoder": added | declared})


def _renamed(vocab: dict[str, int], declared: dict[int, Any]) -> dict[str, int]:
    """Fine-tunes give spare pieces new names in the settings."""
    names = {index: token_text(token) for index, token in declared.items() if token_text(token) not in vocab}
    return {names.get(index, piece): index for piece, index in vocab.items()}


def _sentencepiece_pipeline(proto: Any, vocab: dict[str, int], settings: Settings) -> Backend:
    """Where no class builds the pipeline, the file's own options do."""
    trainer, spec, kind = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    user_defined = [piece for piece, index in vocab.items() if proto.pieces[index].type == kind.USER_DEFINED]
    if trainer.model_type == trainer.UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        model = models.Unigram(scores, trainer.unk_id, trainer.byte_fallback)
    else:
        normal = {piece: index for piece, index in vocab.items() if proto.pieces[index].type == kind.NORMAL}
        merges = sorted(_splits(normal), key=lambda pair: -proto.pieces[normal["".join(pair)]].score)
        options = {"unk_token": trainer.unk_piece, "fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        model = models.BPE(vocab, merges, ignore_merges=bool(user_defined), **options)

    legacy = settings.get("legacy", True)
    normalizing: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        normalizing += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.escape_whitespaces:
        normalizing.append(normalizers.Replace(" ", "▁"))
    splitting: list[Any] = []
    if spec.add_dummy_prefix:
        splitting.append(pre_tokenizers.Metaspace(prepend_scheme="always" if legacy else "first", split=False))
        if legacy:  # Metaspace adds no prefix to a text that starts with a space, but SentencePiece does.
            normalizing.append(normalizers.Replace(Regex(r"\A▁"), "▁▁"))
    if user_defined:
        longest_first = sorted(user_defined, key=len, reverse=True)
        splitting.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
    backend: Backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    backend.decoder = sentencepiece_decoder(spec.add_dummy_prefix)
    return backend
