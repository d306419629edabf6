"""The regular expressions that cut a text into words, before byte pairs are merged."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _pattern(word: str, digits: int, after_symbols: str = r"\r\n", letters: str = r"\p{L}") -> str:
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[{after_symbols}]*|{_SPACES}"


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = _pattern(_WORD, 3)
QWEN2 = _pattern(_WORD, 1)
TEKKEN = _pattern(_CASED_WORD, 1, r"\r\n/")
GPT4O = _pattern(f"{_CASED_WORD}{_CONTRACTION}?", 3, r"\r\n/")
QWEN3_5 = _pattern(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", 1, letters=r"\p{L}\p{M}")
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
