"""Train checkpoints/tiny-ulm to spell numbers below a million: python -m checkpoints.train_tiny_ulm

It turns "4017" into "four thousand seventeen". One number in ten is kept out of training, for the tests.
"""

import sys
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
import tokenizers

import jaxllm
from jaxllm.formats import Checkpoint, write_checkpoint
from jaxllm.formats.checkpoint import with_tokens
from jaxllm.formats.ulm import ulm_config
from jaxllm.model.params import named
from jaxllm.text.tokenizer import Tokenizer

STEPS, BATCH, LENGTH = 2500, 64, 16
SMALL = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
SMALL += ["thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def spell(number):
    if number < 20:
        return SMALL[number]
    unit, word = (1000, "thousand") if number >= 1000 else (100, "hundred") if number >= 100 else (10, None)
    count, rest = divmod(number, unit)
    head = f"{spell(count)} {word}" if word else TENS[count - 2]
    return f"{head} {spell(rest)}" if rest else head


def held_out(number):
    return number >= 1000 and zlib.crc32(str(number).encode()) % 10 == 0


def numbers(rng):
    """Of every length, with more zeros and ones than chance gives: they are the hard cases."""
    odds = np.array([3, 2, 1, 1, 1, 1, 1, 1, 1, 1])
    while True:
        digits = rng.choice(10, size=max(rng.integers(1, 7, size=2)), p=odds / odds.sum())
        yield int("".join(map(str, digits)))


def make_tokenizer():
    words = [*SMALL, *TENS, "hundred", "thousand"]
    vocab = ["<unk>", "<end>", *"0123456789", *words, *(f" {word}" for word in words)]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(vocab)}, "<unk>"))
    backend.normalizer = tokenizers.normalizers.Strip()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d| ?[a-z]+"), "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    settings = {"unk_token": "<unk>", "eos_token": "<end>", "chat_template": "{{ messages[-1].content }}"}
    return Tokenizer(backend.to_str(), settings)


def batches(tokenizer, rng):
    """Tokens, their lengths, and the lengths of the prompts."""
    seen = (number for number in numbers(rng) if not held_out(number))
    while True:
        tokens, lengths, prompts = np.zeros((BATCH, LENGTH), np.int32), *np.zeros((2, BATCH), np.int32)
        for row, number in zip(range(BATCH), seen, strict=False):
            ids = [*tokenizer.encode(f"{number}{spell(number)}"), tokenizer.eos_id]
            tokens[row, : len(ids)], lengths[row], prompts[row] = ids, len(ids), len(str(number))
        yield tokens, lengths, prompts


def loss(params, tokens, lengths, prompts):
    logits = jaxllm.forward(params, tokens, lengths, prefix_lengths=prompts)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    targets = np.arange(1, LENGTH)
    return losses.mean(where=(targets >= prompts[:, None]) & (targets < lengths[:, None]))


def train(folder):
    tokenizer = make_tokenizer()
    config = ulm_config(tokenizer.size, width=64, hidden=96, layers=3, heads=4, head_dim=16, context=32)
    params = jaxllm.random_params(with_tokens(config, tokenizer))
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, 100, STEPS)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.98))
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, batch):
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    for index, batch in zip(range(1, STEPS + 1), batches(tokenizer, np.random.default_rng(0)), strict=False):
        params, state, value = step(params, state, batch)
        if index % 250 == 0:
            print(f"step {index}: loss {value:.4f}", flush=True)
    write_checkpoint(Checkpoint(params.config, named(params).__getitem__, tokenizer, {}, None), folder)


if __name__ == "__main__":
    train(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent / "tiny-ulm")
