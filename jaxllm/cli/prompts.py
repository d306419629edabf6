"""What a model is given for the user's text."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxllm.cli.options import System

if TYPE_CHECKING:
    from jaxllm import Model


@dataclass(frozen=True)
class Framing:
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False
    system: System = None

    def check(self, model: "Model") -> None:
        if self.system is not None and not self.is_chat(model):
            cause = "--raw turns that off" if self.raw else "this model has none"
            raise ValueError(f"--system needs the chat template, and {cause}; put its text in the prompt")

    def is_chat(self, model: "Model") -> bool:
        return not self.raw and model.tokenizer is not None and model.tokenizer.has_chat_template

    def prompt(self, model: "Model", text: str) -> Any:
        if not text or not self.is_chat(model):  # An empty prompt is refused, and a template would hide it.
            return text
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": text}]
