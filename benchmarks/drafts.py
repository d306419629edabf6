"""N-gram drafting beside plain decoding, and beside llama.cpp's plain decoding and prompt lookup, on one GGUF file."""

import argparse
import functools
import inspect
import textwrap
import time

import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import jaxllm
from benchmarks import models
from benchmarks.engines import CORES
from benchmarks.features import compare
from benchmarks.gguf_files import gguf_file
from benchmarks.llamacpp import Context, Model

NOTICE = (
    "The harbour office will be closed on Monday for repairs to the roof. Boats that arrive during the day should tie "
    "up at the north pier and leave their papers in the green box by the gate. Fuel can be bought from seven in the "
    "morning until noon, and fresh water is free as always. Anyone who needs the crane must book it by Friday, since "
    "the driver comes over from the mainland and stays for one tide only. We are sorry for the trouble, and we expect "
    "to open again on Tuesday at the usual time."
)
PROMPTS = {
    "editing": "Fix the spelling mistakes in this text:\n\n"
    + NOTICE.replace("repairs", "repares").replace("usual", "usal"),
    "quoting": f"{NOTICE}\n\nRepeat the notice above word for word.",
    "code": f"Add type hints to this function:\n\n```python\n{inspect.getsource(textwrap.indent)}```",
    "prose": "Write a short essay on why people keep gardens.",
}
BUDGET = 160


def jaxllm_token(model, prompt, draft):
    """Seconds for each token after the first."""
    pieces = jaxllm.stream(model, prompt, max_new_tokens=BUDGET, temperature=0, draft=draft)
    next(pieces)
    start = time.perf_counter()
    count = len(list(pieces))
    return (time.perf_counter() - start) / count


def llama_cpp_token(context, prompt, ends, lookup):
    tokens = [*prompt, int(context.feed([prompt], 0)[0].argmax())]
    start = time.perf_counter()
    while tokens[-1] not in ends and len(tokens) < len(prompt) + BUDGET:
        draft = lookup(np.array(tokens, np.intc)).tolist() if lookup else []
        best = context.feed([[tokens[-1], *draft]], len(tokens) - 1, every=True).argmax(-1).tolist()
        for token, guess in zip(best, [*draft, None], strict=True):
            tokens.append(token)
            if token != guess or token in ends:
                break
        if draft:
            context.trim(len(tokens) - 1)
    return (time.perf_counter() - start) / (len(tokens) - len(prompt) - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT)
    parser.add_argument("--format", default="Q8_0")
    options = parser.parse_args()
    folder, cache = models.locate(options.model)
    path = gguf_file(folder, options.format, cache)
    model, context = jaxllm.load(path), Context(Model(path), 1, 1024, CORES)
    for name, text in PROMPTS.items():
        prompt = model.tokenizer.apply_chat_template([{"role": "user", "content": text}])
        rival = functools.partial(llama_cpp_token, context, prompt, model.config.eos_ids)
        runs = {
            "jaxllm, n-gram drafts": functools.partial(jaxllm_token, model, prompt, "ngram"),
            "jaxllm": functools.partial(jaxllm_token, model, prompt, None),
            "llama.cpp": functools.partial(rival, None),
            **{f"llama.cpp, lookup of {n}": functools.partial(rival, LlamaPromptLookupDecoding(3, n)) for n in (3, 7)},
        }
        compare(f"A token of {name}", runs, rounds=3)
    del context, rival, runs  # While llama.cpp is still there to free them.
