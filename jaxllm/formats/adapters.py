"""Recognise adapters, which jaxllm does not apply. Without this check a fine-tune would run as its base model."""

from collections.abc import Iterable

PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
NOT_APPLIED = "jaxllm does not apply adapters. Merge it into its base model with peft's merge_and_unload, and load that"


def refuse_peft_files(source: object, files: Iterable[str]) -> None:
    """`files` are the names in the folder or repository `source`."""
    if found := sorted(set(PEFT_FILES).intersection(files)):
        raise ValueError(f"{source} holds a peft adapter ({found[0]}), and {NOT_APPLIED}.")


def refuse_peft_tensors(source: object, names: Iterable[str]) -> None:
    """A peft model that was saved whole has its adapter among the base weights."""
    if found := sorted(name for name in names if ".lora_" in name or ".base_layer." in name):
        raise ValueError(f"{source} holds a peft adapter (the tensor {found[0]!r:.200}), and {NOT_APPLIED}.")
