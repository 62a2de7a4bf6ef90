import asyncio

import pytest

from longread.cli.check import run_sample_check
from longread.common.settings import Settings
from tests.support import GRANITE_MODEL_ID
from tests.support.commands import run_cli
from tests.support.sample import create_transcribing_backend


@pytest.mark.parametrize(
    ("corrupt_output", "exit_status", "expected_message"),
    [
        (lambda text: text, 0, "scripted reads the sample correctly"),
        (lambda text: text.replace("e", "c"), 1, "does NOT read"),
        (lambda text: text.replace("<PAGE>", ""), 1, "2 of its pages were read again"),
    ],
)
def test_check_compares_single_and_multi_page_output_with_the_text_layer(
    unlimited_processor, capsys, corrupt_output, exit_status, expected_message
):
    assert (
        asyncio.run(
            run_sample_check(create_transcribing_backend(unlimited_processor, corrupt_output).model, Settings())
        )
        == exit_status
    )
    assert expected_message in capsys.readouterr().out


@pytest.mark.slow
def test_random_weights_fail_the_check(tiny_unlimited_checkpoint):
    exit_status, output, _ = run_cli("check", "--model", tiny_unlimited_checkpoint.name)
    assert (exit_status, output.count("of the words agree"), "does NOT read" in output) == (1, 4, True)


@pytest.mark.slow
def test_real_weights_pass_the_check():
    assert run_cli("check", "--model", GRANITE_MODEL_ID)[0] == 0


def test_check_rejects_a_handwriting_model(tiny_dan_checkpoint):
    exit_status, _, log = run_cli("check", "--model", tiny_dan_checkpoint.directory)
    assert (exit_status, "is not what" in log) == (2, True)
