"""`jaxllm generate --input`: keeps the engine full with a few rows at a time, and writes each as it finishes."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxllm.cli.batch_fields import copied_fields, read_question
from jaxllm.cli.batch_identity import load_identified
from jaxllm.cli.batch_input import BatchInput, Line
from jaxllm.cli.batch_output import BatchOutput, Run, open_output
from jaxllm.cli.console import complain, counted, note, progress
from jaxllm.cli.options import Loading, with_draft_model
from jaxllm.cli.prompts import Framing
from jaxllm.cli.replies import Stopwatch
from jaxllm.engine.model import Model
from jaxllm.engine.prompts import template_arguments
from jaxllm.engine.settings import Job, prepare

SHOWN_ERRORS = 10
CHAT_SETTINGS = ("tools", "tool_choice", "reasoning_effort", "max_reasoning_tokens")  # They need messages.
CHAT_SETTINGS += ("chat_template_kwargs", "continue_final_message")


@dataclass(eq=False)
class Row:
    line: int
    copied: dict[str, Any] = field(default_factory=dict)  # Its id, and the user's own fields.
    job: Job | None = None
    error: str | None = None

    @property
    def unfinished(self) -> int:
        return sum(not request.finished for request in self.job.requests) if self.job else 0

    def result(self, run: Run) -> dict[str, Any]:
        """An error that is not the row's own, such as a lack of memory, is raised, so that resuming tries again."""
        try:
            if self.job is None:
                raise ValueError(self.error)
            records = [run.record(request.generation) for request in self.job.requests]
        except ValueError as error:
            return self.copied | {"error": f"line {self.line}: {error}"}
        return self.copied | (records[0] if self.job.single else {"sequences": records})


def run_batch(
    input: Path, output: Path | None, resume: bool, framing: Framing, loading: Loading, settings: dict[str, Any]
) -> int:
    with contextlib.closing(BatchInput(input)) as lines, open_output(output, resume) as file:
        model, identity = load_identified(loading, framing, settings)
        results = BatchOutput(file, lines.digest, identity, settings.get("seed"), lines.last_line)
        if output and resume:
            results.take_up(output)
        if results.run.model is None:
            complain("warning", f"{output} is of version 1, which knows the model by its name and not by its weights")
        framing.check(model)
        settings = with_draft_model(settings, loading)
        # A mistake in the flags is one error, and not one for each row.
        template_arguments(settings)
        prepare(model, [0], **settings | dict.fromkeys(CHAT_SETTINGS))
        left = (line for line in lines if not results.has_line[line.number])
        rows = (_prepared(line, model, framing, settings, results.run) for line in left)
        earlier, stopwatch = results.rows, Stopwatch()
        tokens = cut_rows = 0
        with progress(lines.rows, "row", earlier) as bar, stopwatch.running():
            for row in _finished(model, rows):
                results.write(row.line, result := row.result(results.run))
                replies = [] if "error" in result else result.get("sequences", [result])
                tokens += sum(len(reply["tokens"]) for reply in replies)
                cut_rows += any(reply["finish_reason"] == "length" for reply in replies)
                if "error" in result and results.bad_rows <= SHOWN_ERRORS:
                    bar.clear()
                    complain("bad row", result["error"])
                bar.update()
    if cut_rows:
        note(f"The length limit cut {counted(cut_rows, 'row')} off.")
    counts = [counted(results.rows, "row"), f"{earlier:,} from before" * resume, f"{results.bad_rows:,} bad"]
    note(", ".join([*filter(None, counts), counted(tokens, "token"), f"{tokens / stopwatch.seconds:,.1f} tokens/s"]))
    return 1 if results.bad_rows else 0


def _prepared(line: Line, model: Model, framing: Framing, settings: dict[str, Any], run: Run) -> Row:
    row = Row(line.number)
    try:
        fields = line.fields()
        row.copied = copied_fields(fields, run.unused_names)
        question = read_question({name: value for name, value in fields.items() if name not in run.unused_names})
        prompt = question.prompt
        if isinstance(prompt, str) and not question.raw:
            if question.system is not None:
                framing = dataclasses.replace(framing, system=question.system)
                framing.check(model)
            prompt = framing.prompt(model, prompt)
        row.job = prepare(model, prompt, **settings | {"seed": run.row_seed(line.row)} | question.settings)
    except (ValueError, TypeError, RecursionError) as error:
        row.error = str(error).replace(" in row 0", "")  # That counts the rows of one job, not of the file.
    return row


def _finished(model: Model, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows, in the order in which they finish."""
    running: list[Row] = []

    def drain(down_to: int) -> Iterator[Row]:
        while sum(max(row.unfinished, 1) for row in running) > down_to:
            model.engine.run_until(lambda: not all(row.unfinished for row in running))
            for row in [row for row in running if not row.unfinished]:
                running.remove(row)
                yield row

    for row in rows:
        if row.job is None:
            yield row
        else:
            model.engine.submit(row.job.requests)
            running.append(row)
            yield from drain(down_to=2 * model.max_batch)
    yield from drain(down_to=0)
