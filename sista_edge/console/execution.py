"""Running a parsed command: the API call, its messages with parameters as flags, the output and the exit status."""

import errno
import json
import keyword
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import takewhile
from typing import Any, NoReturn

from typer import TyperException
from typer.core import TyperGroup

from sista_edge import api, errors
from sista_edge.console import formatters
from sista_edge.console.progress_display import RowStream, print_to_stderr, show_progress

type Context = Any  # Typer passes an instance of a private class

# A parameter is a whole word. Backticks inside a path or a quoted name belong to the user's text.
PARAMETER_WORD_PATTERN = re.compile(rf"(?<![^\s(]){errors.PARAMETER_PATTERN.pattern}(?=[.,:;)]*(\s|$))")
MESSAGE_FIELDS = {"detail", "error", "first_error", "fix", "notes", "objection", "skipped"}
NESTED_FIELDS = {"compared", "findings", "guard", "lineage", "predictions"}


class CommandGroup(TyperGroup):
    """Reports Typer's usage errors in the format of a `UsageError`. No arguments print the help."""

    def main(self, args: Any = None, *positional: Any, standalone_mode: bool = True, **options: Any) -> Any:
        words = sys.argv[1:] if args is None else args
        options["standalone_mode"] = False  # Typer then raises its errors and returns the exit status
        try:
            status = super().main(words or ["--help"], *positional, **options)
        except TyperException as error:
            as_json = "--json" in takewhile(lambda word: word != "--", words)
            message = re.sub(r"\s*\n\s*", " ", error.format_message()).replace(": Value error, ", ": ", 1)
            exit_with_error(message, error.exit_code, as_json=as_json)
        if standalone_mode:
            sys.exit((status or 0) if words else 2)
        return status


def list_flags(context: Context) -> set[str]:
    commands = context.find_root().command.commands.values()
    return {flag for command in commands for option in command.params for flag in option.opts + option.secondary_opts}


def call_api(context: Context, display: AbstractContextManager[Any], /, **overrides: Any) -> Any:
    """Call the command's API function with its parameters, `overrides` and the callback from `display`.

    A value of None selects the API's default. The messages in the result name flags.
    """
    name = context.command.name
    flags = list_flags(context)
    with handle_expected_errors(flags, as_json=context.params["as_json"]), display as progress:
        parameters = context.params | overrides | {"as_json": None, "progress": progress}
        function = getattr(api, f"{name}_" if keyword.iskeyword(name) else name)
        result = function(**{key: value for key, value in parameters.items() if value is not None})
    return render_messages(result, flags)


def run_command(context: Context, format_result: Callable[[Any], Iterable[str]], **overrides: Any) -> None:
    """Call the API, print the result as JSON or with `format_result`, and exit 1 if it records a failure."""
    display = nullcontext() if context.command.name == "inspect" else show_progress()  # it has no stages
    result = call_api(context, display, **overrides)
    if getattr(result, "rank", 0) > 0:  # under torchrun, only the first process prints
        return
    if context.params["as_json"]:
        print(json.dumps(asdict(result), default=str), flush=True)
    else:
        print("\n".join(map(formatters.sanitize_line, format_result(result))), flush=True)
    if failure := formatters.describe_failure(context.command.name, result):
        exit_with_error(failure)


def run_predict(context: Context) -> None:
    """Run `predict`. With neither --out nor --json, the rows go to stdout and the summary to stderr."""
    sources = (path for name in context.params["sources"] for path in (_read_stdin_paths() if name == "-" else [name]))
    out = context.params["out"]
    format_summary = formatters.format_prediction_result
    if out or context.params["as_json"]:
        run_command(context, lambda result: [format_summary(result), f"Rows: {out}"], sources=sources)
        return
    stream = RowStream(partial(render_flags, flags=list_flags(context)))
    result = call_api(context, nullcontext(stream.report_progress), sources=sources, out=stream)
    print_to_stderr(format_summary(result))
    if failure := formatters.describe_failure("predict", result):
        exit_with_error(failure)


def _read_stdin_paths() -> Iterator[str]:
    """Read one path per line, or NUL-separated paths as from `find -print0`."""
    text = os.fsdecode(sys.stdin.buffer.read()).removeprefix("\ufeff")
    return (line.removesuffix("\r") for line in text.split("\0" if "\0" in text else "\n") if line.strip())


def render_flags(message: str, flags: Collection[str]) -> str:
    """Rewrite each API parameter in `message` that is among `flags`: `export=False` becomes --no-export."""

    def render_flag(match: re.Match[str]) -> str:
        name, value = match.group("name", "value")
        flag = errors.format_flag(f"no_{name}" if value == "False" else name)
        if flag not in flags:
            return match[0]
        return flag if value in (None, "True", "False") else f"{flag} {value.strip("'")}"

    return PARAMETER_WORD_PATTERN.sub(render_flag, message)


def render_messages(value: Any, flags: Collection[str]) -> Any:
    """Apply `render_flags` to the `MESSAGE_FIELDS` of the result `value` and of its `NESTED_FIELDS`."""
    if isinstance(value, str):
        return render_flags(value, flags)
    if isinstance(value, list | tuple):
        return type(value)(render_messages(item, flags) for item in value)
    if isinstance(value, dict):
        return {key: render_messages(item, flags) for key, item in value.items()}
    names = (MESSAGE_FIELDS | NESTED_FIELDS).intersection(getattr(value, "__dataclass_fields__", ()))
    changes = {name: render_messages(field, flags) for name in names if (field := getattr(value, name))}
    return replace(value, **changes) if changes else value


def exit_with_error(message: str, status: int = 1, *, as_json: bool = False) -> NoReturn:
    if as_json:
        with suppress(OSError):  # `message` has priority over a failure of stdout
            print(json.dumps({"error": message}))
    print_to_stderr("error: " + formatters.sanitize_line(" ".join(message.splitlines())))
    raise SystemExit(status)


@contextmanager
def handle_stdout_errors() -> Iterator[None]:
    """Turn a failed write to stdout into exit status 1, with one error line unless a pipe was closed."""
    try:
        try:
            yield
        finally:
            print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the interpreter flushes it at exit
        if isinstance(error, BrokenPipeError):  # as in `predict | head`
            raise SystemExit(1) from None
        exit_with_error(f"Cannot write to standard output: {error.strerror}.")


@contextmanager
def handle_expected_errors(flags: Collection[str], *, as_json: bool) -> Iterator[None]:
    """Turn an expected failure into one error line and exit status 1, or 2 for a `UsageError`."""
    try:
        with errors.translate_memory_errors("a smaller model or a larger machine"):
            yield
    except errors.SistaError as error:
        status = 2 if isinstance(error, errors.UsageError) else 1
        exit_with_error(render_flags(str(error), flags), status, as_json=as_json)
    except ImportError as error:
        message = f"A library does not load: {errors.get_first_line(error)}. Run 'sista-edge doctor' for the fix."
        exit_with_error(message, as_json=as_json)
    except OSError as error:
        if isinstance(error, BrokenPipeError) or error.filename == "<stdout>":
            raise  # for handle_stdout_errors
        cause = error.strerror or errors.get_first_line(error)
        hint = " Free some space, or choose an --out on another disk." if error.errno == errno.ENOSPC else ""
        exit_with_error(f"{cause}: {error.filename or 'while reading or writing'}.{hint}", as_json=as_json)
