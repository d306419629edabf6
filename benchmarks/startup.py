"""Time to the first token and peak memory of `jaxllm generate`, beside a transformers script, each in a new process."""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from benchmarks import models
from benchmarks.features import compare

QUESTION = "Why is the sky blue?"
SCRIPT = f"""
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{{"role": "user", "content": {QUESTION!r}}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""


def first_output(command, peaks):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # A warm start compiles no Python, for either command.
    start = time.perf_counter()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, *command], env=env, **streams)
    assert process.stdout.read(1), "the command printed nothing"
    elapsed = time.perf_counter() - start
    process.stdout.read()
    peaks.append(os.wait4(process.pid, 0)[2].ru_maxrss * 1024)
    return elapsed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT)
    model = parser.parse_args().model
    commands = {"jaxllm generate": ["-m", "jaxllm", "generate", QUESTION, "--model", model, "--max-new-tokens", "32"]}
    if not model.endswith(".gguf"):  # A folder spares transformers its calls to the hub.
        commands = {"transformers": ["-c", SCRIPT, str(models.locate(model)[0])], **commands}
    peaks = {name: [] for name in commands}
    compare("To the first token", {n: lambda n=n: first_output(commands[n], peaks[n]) for n in commands}, rounds=11)
    for name, sizes in peaks.items():
        print(f"{name} peaks at {sizes[0] / 1e9:.2f} GB in its first run, and {median(sizes) / 1e9:.2f} GB after")
