"""A long text is tokenized in blocks, and gets the ids that it would get whole."""

import pytest
import tokenizers

from jaxllm.text.tokenizer import Tokenizer


@pytest.mark.parametrize("run", ["a", " "], ids=["word", "spaces"])
def test_a_word_or_a_run_of_spaces_may_be_longer_than_a_block(run, monkeypatch):
    """These merges pair letters from the start of a run, so they depend on where the run seems to start."""
    vocab = {piece: index for index, piece in enumerate(["x", "a", "aa", "Ġ", "ĠĠ"])}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "a"), ("Ġ", "Ġ")]))
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = Tokenizer(library.to_str(), {})
    monkeypatch.setattr("jaxllm.text.tokenizer.BLOCK", 16)
    monkeypatch.setattr("jaxllm.text.tokenizer.MARGIN", 4)
    for lead in range(1, 5):
        text = "x" * lead + run * 61 + "x aa x"
        assert list(tokenizer.encode_long(text)) == library.encode(text).ids
