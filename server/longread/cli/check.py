"""The `longread check` command."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from longread.cli import model_download
from longread.cli.logging_config import configure_cli_logging
from longread.common.errors import UsageError
from longread.common.settings import Settings
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel
from longread.sample.comparison import SampleComparison, compare_with_sample
from longread.sample.verification import save_verification_result


def run_command(cli_args: dict[str, Any]) -> int:
    """Check the configured model on the built-in sample, and return the exit status."""
    settings = Settings.from_options(cli_args)
    configure_cli_logging()
    model = model_download.find_model(settings)
    if not model.processor.supports_bboxes:
        raise UsageError(f"The sample is printed pages to transcribe, which is not what {model.name} is for.")
    return asyncio.run(run_sample_check(model, settings))


async def run_sample_check(model: LoadedModel, settings: Settings) -> int:
    """Read the sample whatever result is cached, replace that result, and return the exit status."""
    comparisons = []
    async with aclosing(AsyncReader(settings, lambda _: replace(model, needs_verification=False))) as reader:
        async for comparison in compare_with_sample(await reader.load_model()):
            _print_comparison(comparison)
            comparisons.append(comparison)
        save_verification_result(model, comparisons)
    has_failed = any(comparison.describe_failure() for comparison in comparisons)
    print(f"{model.name} {'does NOT read' if has_failed else 'reads'} the sample correctly.")
    return int(has_failed)


def _print_comparison(comparison: SampleComparison) -> None:
    usage = comparison.document.usage
    counts = f"{usage.completion_tokens} tokens in {usage.forward_passes} steps"
    print(f"Read {comparison.mode}: {counts} and {usage.seconds:.1f} s")
    for page, agreement in zip(comparison.document.pages, comparison.word_agreements, strict=True):
        print(f"  Page {page.number}: {agreement:.0%} of the words agree. {page.reason or ''}".rstrip())
    if usage.reread_pages:
        print(f"  The multi-page request went wrong, and {usage.reread_pages} of its pages were read again alone.")
