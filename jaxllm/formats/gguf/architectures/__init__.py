"""llama.cpp's architectures. Each turns a file's keys into transformers' config, and names its tensors."""

from jaxllm.formats.gguf.architectures import deepseek, gemma, granite, lfm, llama, others, qwen
from jaxllm.formats.gguf.architectures.architecture import Architecture

ARCHITECTURES: dict[str, Architecture] = {
    "llama": llama.LLAMA,
    "mistral3": llama.MISTRAL3,
    "smollm3": llama.SMOLLM3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3next": qwen.QWEN3_NEXT,
    "qwen35": qwen.QWEN3_5,
    "qwen35moe": qwen.QWEN3_5_MOE,
    "qwen4exp": qwen.QWEN4,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "lfm2": lfm.LFM2,
    "lfm2moe": lfm.LFM2_MOE,
    "lfm3": lfm.LFM3,
    "granite": granite.GRANITE,
    "granitehybrid": granite.GRANITE_HYBRID,
    "deepseek2": deepseek.DEEPSEEK2,
    "glm4moe": deepseek.GLM4_MOE,
    "gpt-oss": others.GPT_OSS,
    "olmo2": others.OLMO2,
    "phi3": others.PHI3,
    "gpt2": others.GPT2,
}
