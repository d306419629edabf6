"""Keeps a model's output from driving the terminal."""

# Without these no escape sequence can start, so pieces of a stream can be cleaned one by one.
_CONTROLS = {code: None for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """The text without its control characters, other than newline and tab."""
    return text.translate(_CONTROLS)
