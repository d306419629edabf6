"""How far each quantised model's next-token distribution is from that of transformers in float32."""

import argparse
import math
import sys
from pydoc_data.topics import topics

import jax
import numpy as np
import torch
import transformers

import jaxllm
from benchmarks import llamacpp, models
from benchmarks.engines import CORES
from benchmarks.gguf_files import gguf_file
from benchmarks.report import table
from jaxllm.formats import open_checkpoint
from jaxllm.formats.gguf.header import read_header
from jaxllm.model.params import specs
from jaxllm.weights.quantize import bits_for

LENGTH = 512


def passages(folder, count):
    """Evenly spaced stretches of the language reference that ships with Python."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    ids = open_checkpoint(folder).tokenizer.encode(text, add_special_tokens=False)
    return [ids[start : start + LENGTH] for start in np.linspace(0, len(ids) - LENGTH, count, dtype=int)]


def transformers_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0]


def llama_cpp_logits(path):
    context = llamacpp.Context(llamacpp.Model(path), 1, LENGTH, CORES)
    return lambda ids: context.feed([ids], 0, every=True)


def jaxllm_logits(source, **options):
    """With the packed weights, so through the kernels that `generate` uses."""
    model, forward = jaxllm.load(source, **options), jax.jit(jaxllm.forward)
    return lambda ids: forward(model.packed, np.array([ids]))[0]


def logprobs(logits):
    return torch.tensor(np.asarray(logits, np.float32)).log_softmax(-1)


def compare(logits, texts, references):
    """The mean KL divergence in nats, and how often the best token is the same."""
    divergences, same = [], []
    for ids, reference in zip(texts, references, strict=True):
        found = logprobs(logits(ids))
        divergences.append((reference.exp() * (reference - found)).sum(-1))
        same.append(found.argmax(-1) == reference.argmax(-1))
    return [f"{torch.cat(divergences).mean():.5f}", f"{torch.cat(same).float().mean():.1%}"]


def file_bits(path):
    matrices = [tensor for tensor in read_header(path).tensors.values() if len(tensor.shape) > 1]
    return 8 * sum(matrix.nbytes for matrix in matrices) / sum(math.prod(matrix.shape) for matrix in matrices)


def own_bits(folder, mode):
    declared = specs(open_checkpoint(folder).config).values()
    sizes = {spec: math.prod(spec.shape) for spec in declared if bits_for(spec, mode)}
    return sum(size * (bits_for(spec, mode) + 16 / 32) for spec, size in sizes.items()) / sum(sizes.values())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=models.DEFAULT, help="a hub name or a folder")
    parser.add_argument("--formats", default="Q8_0,int8,Q4_0,int4,Q4_K_M", help="GGUF types and quantize= values")
    parser.add_argument("--passages", type=int, default=4, help=f"of {LENGTH} tokens each")
    parser.add_argument("--backend", default="auto", help="jaxllm's")
    options = parser.parse_args()
    folder, cache = models.locate(options.model)
    texts = passages(folder, options.passages)
    references = [logprobs(logits) for logits in map(transformers_logits(folder), texts)]

    rows = [["weights", "bits per weight", "jaxllm KL", "same best token", "llama.cpp KL", "same best token"]]
    for kind in options.formats.split(","):
        if kind in ("int8", "int4"):
            ours = compare(jaxllm_logits(folder, quantize=kind, backend=options.backend), texts, references)
            rows.append([f'quantize="{kind}"', f"{own_bits(folder, kind):.2f}", *ours, "", ""])
        else:
            path = gguf_file(folder, kind, cache)
            ours = compare(jaxllm_logits(path, backend=options.backend), texts, references)
            theirs = compare(llama_cpp_logits(path), texts, references)
            rows.append([f"{kind} file", f"{file_bits(path):.2f}", *ours, *theirs])
        print(*rows[-1], file=sys.stderr)
    print(table(rows))


if __name__ == "__main__":
    main()
