"""The `poisonkit` command: its subcommands, and how a failure ends."""

import io
import logging
import os
import signal
import sys
from typing import Annotated, Any, NoReturn, TextIO

import typer

from poisonkit import __version__
from poisonkit.cli.audit import audit
from poisonkit.cli.clean import clean
from poisonkit.cli.convert import convert
from poisonkit.cli.datasets import datasets
from poisonkit.cli.generate import generate
from poisonkit.cli.inspect import inspect
from poisonkit.cli.pretrain import pretrain
from poisonkit.cli.restore import restore
from poisonkit.cli.study import study
from poisonkit.cli.surface import surface
from poisonkit.cli.train import train
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger
from poisonkit.report.terminal import escape_control_characters
from poisonkit.resources import limit_thread_count

app = typer.Typer(add_completion=False, rich_markup_mode="markdown", pretty_exceptions_enable=False)
for command in (generate, audit, clean, restore, train, study, pretrain, surface, inspect, convert, datasets):
    app.command()(command)


@app.callback(invoke_without_command=True)
def print_overview(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Test offline reinforcement learning against data poisoning."""
    if version or context.invoked_subcommand is None:
        print(f"poisonkit {__version__}" if version else context.get_help())
        raise typer.Exit


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(escape_control_characters(record.getMessage()), file=sys.stderr)


def run_command_line(arguments: list[str] | None = None) -> int:
    """The exit code. Whatever goes wrong is 2, since 1 means that an audit found something."""
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    try:
        return app(arguments, prog_name="poisonkit", standalone_mode=False) or 0
    except PoisonkitError as error:
        message = str(error)
    except typer.TyperException as error:
        message = f"{getattr(error, 'format_message', error.__str__)().rstrip('.')}. See --help."
    except (Exception, SystemExit) as error:
        if os.environ.get("POISONKIT_TRACEBACK"):
            raise
        message = f"Unexpected {type(error).__name__}: {error}. Set POISONKIT_TRACEBACK=1 to see where."
    print("poisonkit:", escape_control_characters(" ".join(message.split())), file=sys.stderr)
    return 2


class _PipeWriter(io.FileIO):
    """Discards output once the reader has gone, so that `poisonkit audit ... | head` keeps its exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _wrap_stream(stream: TextIO) -> TextIO:
    """Return `stream` such that neither a closed pipe nor a character outside its encoding raises."""
    stream.flush()
    buffer = stream.buffer if stream.isatty() else io.BufferedWriter(_PipeWriter(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)


def main() -> NoReturn:
    limit_thread_count()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed, as for Ctrl-C
    sys.stdout, sys.stderr = _wrap_stream(sys.stdout), _wrap_stream(sys.stderr)
    sys.exit(run_command_line())
