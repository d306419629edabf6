"""`jaxllm score`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import jaxllm
from jaxllm.cli.console import progress, read_text, show, write_json
from jaxllm.cli.options import AsJson, Loading

if TYPE_CHECKING:
    from jaxllm import Model

WINDOW = 2048  # The default, and also the number of tokens that are scored in one call.


def score(
    file: Annotated[Path, typer.Argument(help="UTF-8 text, or - for stdin.")],
    *,
    window: Annotated[
        int | None, typer.Option(min=2, help=f"Tokens seen at once; at most {WINDOW} by default.")
    ] = None,
    stride: Annotated[int | None, typer.Option(min=1, help="How far the window moves; half of it by default.")] = None,
    as_json: AsJson = False,
    loading: Loading,
) -> None:
    """Measure a model's perplexity on a text of any length."""
    text = read_text(file)
    model = loading.load(max_idle_bytes=0)  # No window starts as another did.
    window = window or min(WINDOW, model.max_context)
    stride = stride or window // 2
    if window > model.max_context:
        raise ValueError(f"--window is {window}, but the context holds {model.max_context} tokens; make it smaller")
    if stride > window:
        raise ValueError(f"--stride is {stride}, so windows of {window} would skip tokens; make it smaller")
    if model.tokenizer is None:
        raise ValueError("this model has no tokenizer; put tokenizer.json in its folder")
    if len(ids := model.tokenizer.encode_long(text)) < 2:
        raise ValueError(f"{file} is too short to score; it needs at least two tokens")
    stride = min(stride, window - 1)  # Nothing in a window predicts its first token, so the last window has to.
    nats = -_total_logprob(model, ids, window, stride, keeps_first=ids[0] == model.tokenizer.bos_id) / (len(ids) - 1)
    perplexity = math.exp(nats) if nats < 700 else math.inf
    if as_json:
        write_json({"perplexity": perplexity, "tokens": len(ids) - 1, "window": window, "stride": stride})
    else:
        show(f"perplexity {perplexity:.4f} over {len(ids) - 1} tokens (window {window}, stride {stride})\n")


def _total_logprob(model: "Model", ids: Sequence[int], window: int, stride: int, keeps_first: bool) -> float:
    """Each token after the first is scored once, in the first window that holds it."""
    starts, total = range(0, max(len(ids) - window, 0) + stride, stride), 0.0
    together = max(WINDOW // window, 1)
    with progress(len(ids) - 1, "token") as bar:
        for first in range(0, len(starts), together):
            contexts, texts = [], []
            for start in starts[first : first + together]:
                tokens, known = ids[start : start + window], window - stride if start else 1
                # A model that was trained with a BOS predicts badly without one.
                contexts.append([ids[0] if keeps_first else tokens[0], *tokens[1:known]])
                texts.append(list(tokens[known:]))
            for result in jaxllm.score(model, texts, contexts):
                total += math.fsum(result.logprobs)
                bar.update(len(result.logprobs))
    return total
