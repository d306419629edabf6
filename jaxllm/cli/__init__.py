"""The command line. No module that this one imports may import JAX at its top: `--help` must not wait for it."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from jaxllm.cli import compile_cache
from jaxllm.cli.bench import bench
from jaxllm.cli.chat import chat
from jaxllm.cli.console import complain, describe
from jaxllm.cli.convert import convert
from jaxllm.cli.generate import generate
from jaxllm.cli.options import spread_groups
from jaxllm.cli.score import score
from jaxllm.cli.serve import serve
from jaxllm.cli.startup import set_environment

MISTAKE, INTERRUPTED, PIPE_CLOSED = 2, 130, 141  # The last two as a shell reports SIGINT and SIGPIPE.

app = typer.Typer(
    help="Run open language models in JAX.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (generate, chat, score, convert, serve, bench):
    app.command()(spread_groups(_command))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"jaxllm {version('jaxllm')}")
        raise typer.Exit


@app.callback()
def _own_flags(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> NoReturn:
    set_environment()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    if status == PIPE_CLOSED:  # Python flushes once more as it exits, and would report that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Carry out a command line, and give its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            commands = typer.main.get_command(app)
            with commands.make_context("jaxllm", list(arguments) or ["--help"]) as context:
                return commands.invoke(context) or 0
    except typer.Exit as exit:
        return exit.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except typer.TyperException as error:
        complain("error", error.format_message())
    except (OSError, ValueError) as error:
        complain("error", describe(error))
    return MISTAKE


def _show_warning(message: Warning | str, *_: object) -> None:
    if not compile_cache.drop_unreadable(message):
        complain("warning", message)
