"""`longread ask`, with tiny random checkpoints."""

import pytest

from tests.support import SAMPLE_PDF_PATH
from tests.support.commands import run_cli


def test_ask_answers_each_question_about_the_chosen_pages(tiny_docowl_checkpoint):
    status, output, log = run_cli(
        "ask", SAMPLE_PDF_PATH, "Who?", "Who?", "--pages=2", "--model", tiny_docowl_checkpoint.name
    )
    first_answer = output[: len(output) // 2]
    assert (status, output, len(first_answer) > 100) == (0, f"{first_answer}\n{first_answer}", True)
    assert "cut short" in log


def test_ask_with_an_ocr_only_model_suggests_question_answering_models(tiny_dan_checkpoint):
    for model in ([], ["--model", tiny_dan_checkpoint.directory]):
        status, _, log = run_cli("ask", SAMPLE_PDF_PATH, "Who?", *model)
        assert (status, "does not answer questions" in log, "mPLUG/DocOwl2" in log) == (2, True, True)


@pytest.mark.slow
def test_ask_with_a_single_page_model_requires_one_page(tiny_kosmos_checkpoint):
    status, _, log = run_cli("ask", SAMPLE_PDF_PATH, "Who?", "--model", tiny_kosmos_checkpoint.name)
    assert (status, "choose it with --pages" in log) == (2, True)
    assert run_cli("ask", SAMPLE_PDF_PATH, "Who?", "--pages=1", "--model", tiny_kosmos_checkpoint.name)[0] == 0
