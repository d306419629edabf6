"""`jaxllm generate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxllm
from jaxllm.cli import compiling
from jaxllm.cli.console import STDIN, as_record, counted, note, read_piped, read_text, show, write_json
from jaxllm.cli.options import AllSettings, AsJson, Loading, with_draft_model
from jaxllm.cli.prompts import Framing
from jaxllm.cli.replies import Stopwatch, cut_off, follow, show_reasoning

if TYPE_CHECKING:
    from jaxllm import Generation, Model

BATCH = "Batch files"


def generate(
    prompt: Annotated[str | None, typer.Argument(help="It follows any text that is piped in.")] = None,
    *,
    framing: Framing,
    as_json: AsJson = False,
    loading: Loading,
    flags: AllSettings,
    input: Annotated[Path | None, typer.Option(help="Prompts in JSON, CSV or TSV.", rich_help_panel=BATCH)] = None,
    output: Annotated[Path | None, typer.Option(help="Where their results go.", rich_help_panel=BATCH)] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Complete the output.", rich_help_panel=BATCH)] = False,
) -> int:
    """Answer a prompt, or a file of them."""
    settings = flags.given()
    if input is not None:
        if prompt is not None:
            raise ValueError("there is both a prompt and --input; give one of them")
        if resume and output is None:
            raise ValueError("--resume completes a file; name it with --output")
        from jaxllm.cli.batch import run_batch

        return run_batch(input, output, resume, framing, loading, settings)
    if output is not None or resume:
        raise ValueError("--output and --resume are for batch files; give --input too")

    text = _prompt_text(prompt)
    model = loading.load()
    framing.check(model)
    several = settings.get("num_return_sequences", 1) > 1
    as_json = as_json or several or any(map(settings.get, ("logprobs", "top_logprobs", "tools")))
    answer = _all_at_once if several or (model.defaults | settings).get("num_beams", 1) > 1 else _streamed
    results, speed = answer(model, framing.prompt(model, text), with_draft_model(settings, loading), not as_json)
    for result in results if as_json else ():
        write_json(as_record(result))
    tokens = sum(len(result.tokens) for result in results)
    count = f"{counted(tokens, 'token')} {cut_off(results)}".rstrip()
    note(f"{count}, {speed}")
    return 0


def _prompt_text(argument: str | None) -> str:
    """The text on stdin, and then the argument."""
    if argument is None and sys.stdin and sys.stdin.isatty():
        raise ValueError('there is no prompt; give one, as in jaxllm generate "Why is the sky blue?", or pipe it in')
    if argument == "-":
        text = read_text(STDIN).removesuffix("\n")
    else:
        parts = read_piped().removesuffix("\n"), argument
        text = "\n\n".join(part for part in parts if part)
    if not text:
        raise ValueError("the prompt is empty; give some text")
    return text


def _streamed(model: "Model", prompt: Any, settings: dict[str, Any], shown: bool) -> "tuple[list[Generation], str]":
    from jaxllm.engine.bench import bytes_read

    result, rate = follow(jaxllm.stream(model, prompt, **settings), shown)
    if rate is None:
        return [result], "too few to measure tokens/s"
    effective = " effective" * ("draft" in settings)  # One pass over the weights then gives several tokens.
    return [result], f"{rate:,.1f} tokens/s, {rate * bytes_read(model.packed) / 1e9:,.2f} GB/s{effective}"


def _all_at_once(model: "Model", prompt: Any, settings: dict[str, Any], shown: bool) -> "tuple[list[Generation], str]":
    with compiling.noticing(), (stopwatch := Stopwatch()).running():
        results = jaxllm.generate(model, [prompt], **settings)
    if shown:
        show_reasoning(f"{results[0].reasoning}\n\n" if results[0].reasoning else "")
        show(f"{results[0].text}\n")
    return results, f"{sum(len(result.tokens) for result in results) / stopwatch.seconds:,.1f} tokens/s with prefill"
