"""python -m bench.accuracy COMMAND. The model is chosen by the LONGREAD_* variables."""

import argparse
import asyncio
import re
from importlib.util import find_spec
from pathlib import Path

from bench.accuracy import line_alignment, raw_outputs, report
from bench.accuracy.documents import list_corpus_samples
from bench.accuracy.run import LONGREAD_VARIANT, build_corpus_jobs, load_result, read_and_save_documents
from bench.accuracy.sweep import run_sweep
from longread.common.settings import Settings
from longread.runtime.model_resolution import find_model


def evaluate_corpus(settings, args):
    """Read the corpus samples whose names do not match `args.without`, and print every report."""
    samples = [
        sample for sample in list_corpus_samples() if not (args.without and re.search(args.without, sample.name))
    ]
    asyncio.run(read_and_save_documents(build_corpus_jobs(samples), settings, args.results_directory))
    report.print_born_digital_coverage(samples, args.results_directory)
    report.print_scores_by_category(samples, args.results_directory, find_model(settings).processor.tokenizer)
    report.print_published_metrics(samples, args.results_directory)
    report.print_flagged_page_counts(samples, args.results_directory)
    report.print_page_boundary_errors(samples, args.results_directory)
    if find_spec("olmocr"):
        report.run_olmocr_unit_tests(samples, args.results_directory)
    else:
        print("olmOCR-bench's unit tests: not run. They need the extra `accuracy`.")


def write_omnidocbench_predictions(settings, args):
    """Write `predictions/STEM.md` for each image in `args.images`, which is the input of OmniDocBench's scorer."""
    image_paths = sorted(path for path in args.images.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    jobs = [(path.name, path, None) for path in image_paths]
    asyncio.run(read_and_save_documents(jobs, settings, args.results_directory, variants=[LONGREAD_VARIANT]))
    predictions_directory = args.results_directory / "predictions"
    predictions_directory.mkdir(exist_ok=True)
    for path in image_paths:
        document = load_result(args.results_directory, LONGREAD_VARIANT, path.name)
        (predictions_directory / f"{path.stem}.md").write_text(document.markdown, encoding="utf-8")


def evaluate_line_alignment(settings, args):
    """Print the line alignment report, from the results that the `corpus` command saved."""
    line_alignment.print_alignment_report(
        list_corpus_samples(), args.results_directory, find_model(settings).processor.image_processor, args.skew
    )


def evaluate_window_sweep(settings, args):
    asyncio.run(run_sweep(settings, find_model(settings).processor, args.results_directory))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, handler in (
        ("corpus", evaluate_corpus),
        ("lines", evaluate_line_alignment),
        ("omnidocbench", write_omnidocbench_predictions),
        ("sweep", evaluate_window_sweep),
    ):
        command = commands.add_parser(name)
        command.set_defaults(handler=handler)
        command.add_argument(
            "results_directory", type=Path, help="caches every model output, so use one for each model and device"
        )
    commands.choices["corpus"].add_argument("--without", help="a regular expression for document names to exclude")
    commands.choices["lines"].add_argument("--skew", type=float, default=0, help="skew of the scans, in degrees")
    commands.choices["omnidocbench"].add_argument("images", type=Path, help="the directory of OmniDocBench's images")
    for name, handler, argument_name in (
        ("tagged", raw_outputs.evaluate_tagged_pages, "pages"),
        ("questions", raw_outputs.evaluate_questions, "list"),
    ):
        command = commands.add_parser(name, description=handler.__doc__)
        command.set_defaults(handler=handler)
        command.add_argument(argument_name, type=Path)
    args = parser.parse_args()
    args.handler(Settings(), args)


if __name__ == "__main__":
    main()
