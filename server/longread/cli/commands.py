"""The commands and their options. An option that is absent is None, so that its LONGREAD_* variable applies.

Each command imports its module only when it runs, which keeps `--help` fast.
"""

from collections.abc import Callable
from typing import Any

import click

from longread.common.formats import OUTPUT_FORMATS

type CommandFunction = Callable[..., int]

_MODEL_OPTIONS = (
    click.option(
        "--model",
        metavar="ID_OR_PATH",
        help="Default: baidu/Unlimited-OCR on a CUDA GPU, else ibm-granite/granite-docling-258M.",
    ),
    click.option("--backend", metavar="embedded|sglang|URL", help="A URL is a running SGLang. Default: embedded."),
    click.option("--sglang-args", metavar="ARGS", help="For --backend sglang, such as '--dp-size 2'."),
    click.option("--device", metavar="D", help="A PyTorch device, such as cpu or cuda:0. Default: the best here."),
    click.option("--dtype", metavar="T", help="int8, bfloat16 or float32. Default: the fastest that suits the model."),
    click.option("--attention", metavar="A", help="On a CUDA GPU, triton (the default) or flashinfer."),
    click.option("--window", metavar="N|none", help="Generated tokens kept in the KV cache. Default: as trained."),
)
_VARIABLES_EPILOG = "The options from --model on are also environment variables, such as LONGREAD_MODEL."

_pages_option = click.option("--pages", metavar="RANGE", help="Such as 1-3,7 or 5-. Default: all.")
_password_option = click.option("--password", metavar="P", help="For a locked PDF; also LONGREAD_PASSWORD.")


def _add_model_options(function: CommandFunction) -> CommandFunction:
    for add_option in reversed(_MODEL_OPTIONS):
        function = add_option(function)
    return function


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="longread", message="%(prog)s %(version)s")
def command_group() -> None:
    """Read PDFs and images with an OCR model."""


@command_group.command("ocr", short_help="Read files or directories.", epilog=_VARIABLES_EPILOG)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option("-o", "--output", metavar="PATH", help="A file or a directory. Default: standard output.")
@click.option(
    "--format",
    type=click.Choice(OUTPUT_FORMATS, case_sensitive=False),
    help="Default: by the suffix of -o, else markdown.",
)
@_pages_option
@_password_option
@click.option("--pages-per-pass", metavar="auto|all|N", help="For a model that reads several pages together.")
@click.option("--shard", metavar="K/N", help="Read only this part of a directory's files.")
@click.option("--figures", is_flag=True, default=None, help="Embed each figure as an image.")
@click.option("--no-draft", "draft", flag_value=False, default=None, help="Slower, with the same result.")
@_add_model_options
def run_ocr(**cli_args: Any) -> int:
    """Read PDFs and images. INPUT is a file, a directory, or - for standard input.

    A run over a directory resumes where it was stopped.
    """
    from longread.cli import ocr

    return ocr.run_command(cli_args)


@command_group.command("ask", short_help="Ask questions about a file.", epilog=_VARIABLES_EPILOG)
@click.argument("input")
@click.argument("questions", nargs=-1, required=True, metavar="QUESTION...")
@_pages_option
@_password_option
@_add_model_options
def run_ask(**cli_args: Any) -> int:
    """Ask a model that answers questions, such as mPLUG/DocOwl2, about a PDF or an image.

    INPUT is a file, or - for standard input. Several questions share one encoding of the pages. Put -- before a
    question that starts with a dash.
    """
    from longread.cli import ask

    return ask.run_command(cli_args)


@command_group.command("check", short_help="Check that the model reads correctly.", epilog=_VARIABLES_EPILOG)
@_add_model_options
def run_check(**cli_args: Any) -> int:
    """Read a built-in sample with this model and device, and say whether the text is right."""
    from longread.cli import check

    return check.run_command(cli_args)


@command_group.command("serve", short_help="Run the HTTP server.", epilog=_VARIABLES_EPILOG)
@click.option("--host", metavar="HOST", help="Default: 127.0.0.1.")
@click.option("--port", metavar="PORT", help="Default: 8000.")
@click.option("--data-dir", metavar="DIR", help="Where jobs are stored. Default: your user's data directory.")
@click.option("--database", metavar="URL", help="postgresql://..., to share jobs; also LONGREAD_DATABASE.")
@click.option("--api-key", multiple=True, metavar="K", help="May be repeated; also LONGREAD_API_KEY.")
@click.option("--no-auth", is_flag=True, default=None, help="Serve beyond loopback with no key.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="A host name for a server that has no key.")
@_add_model_options
def run_serve(api_key: tuple[str, ...], allow_host: tuple[str, ...], **cli_args: Any) -> int:
    """Serve the HTTP API."""
    from longread.cli import serve

    return serve.run_command(cli_args | {"api_key": api_key or None, "allow_host": allow_host or None})
