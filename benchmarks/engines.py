"""Each engine behind one call: `generate(prompts, count)` greedily adds exactly `count` tokens to each list of ids.

An engine's function takes the weights' path, the most rows and tokens it will see, and its settings.
"""

import numpy as np
import psutil

CORES = min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))
THREADS = list(dict.fromkeys([CORES, len(psutil.Process().cpu_affinity()), *([CORES // 2] if CORES >= 8 else [])]))


def choices(engine, kind):
    """The settings to try, with the likeliest value first, or None where the engine has no such format.

    "weights" is a GGUF type, or "hf" for the safetensors.
    """
    floats = kind == "bf16"
    return {
        "jaxllm": {"weights": ["hf" if floats else kind]},
        "llama.cpp": {
            "weights": ["bf16", "f16"] if floats else [kind],
            "threads": THREADS,
            "flash_attn_type": [1, 0],
            "n_ubatch": [512, 128],
        },
        "openvino": {
            "weights": ["f16" if floats else kind],  # It reads no bf16 file, but computes in bf16 where it can.
            "threads": THREADS,
            "attention": ["PA", "SDPA"],
            "kv_cache": ["u8", "bf16"],
        },
        "transformers": {"weights": ["hf"], "threads": THREADS} if floats else None,
    }[engine]


def jaxllm_engine(path, rows, length):
    import jaxllm

    model = jaxllm.load(path, max_batch=rows, dtype=None if path.endswith(".gguf") else "bfloat16")

    def generate(prompts, count):
        settings = dict(max_new_tokens=count, min_new_tokens=count, temperature=0.0, repetition_penalty=1.0)
        return [result.tokens for result in jaxllm.generate(model, prompts, **settings)]

    return generate


def llama_cpp_engine(path, rows, length, **settings):
    from benchmarks.llamacpp import Context, Model

    model, contexts = Model(path), {}

    def generate(prompts, count):
        shape = (len(prompts), len(prompts[0]))  # A context that fits the task exactly is the fastest.
        if shape not in contexts or contexts[shape][0] < count:
            contexts[shape] = count, Context(model, len(prompts), shape[1] + count, **settings)
        context = contexts[shape][1]
        steps = [context.feed(prompts, 0).argmax(-1)]
        for position in range(shape[1], shape[1] + count - 1):
            steps.append(context.feed(steps[-1][:, None].tolist(), position).argmax(-1))
        return np.transpose(steps)

    return generate


def openvino_engine(path, rows, length, threads, attention, kv_cache):
    import openvino
    import openvino_genai as genai

    properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": kv_cache}
    if attention == "PA":
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = max(length, 1024)  # Its default of 256 would cut the prefill up.
        pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)
    else:
        pipeline = genai.LLMPipeline(path, "CPU", ATTENTION_BACKEND="SDPA", **properties)

    def generate(prompts, count):
        settings = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        if attention == "SDPA":
            return pipeline.generate(openvino.Tensor(np.array(prompts)), settings).tokens
        results = pipeline.generate([openvino.Tensor(np.array([ids])) for ids in prompts], [settings] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    return generate


def transformers_engine(path, rows, length, threads):
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)

    @torch.inference_mode()
    def generate(prompts, count):
        ids = torch.tensor(prompts)
        settings = dict(max_new_tokens=count, min_new_tokens=count, do_sample=False, repetition_penalty=1.0)
        return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings)[:, ids.shape[1] :]

    return generate


ENGINES = {
    "jaxllm": jaxllm_engine,
    "llama.cpp": llama_cpp_engine,
    "openvino": openvino_engine,
    "transformers": transformers_engine,
}
