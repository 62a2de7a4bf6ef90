"""The manual names all that the product has, and nothing that it lacks."""

import re

import click
import pytest

from longread.api.ocr import OcrForm
from longread.cli.commands import command_group
from longread.common.settings import OcrSettings, ServerSettings
from tests.support import REPOSITORY_ROOT
from tests.support.live_server import start_live_server
from tests.support.manual import DOCUMENTATION_PATHS
from tests.support.scripted_backend import ScriptedBackend

MANUAL = "".join(page.read_text() for page in DOCUMENTATION_PATHS)


def list_anchors(page):
    return {
        re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
        for heading in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


def find_undocumented(names):
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", MANUAL)]


@pytest.mark.parametrize("page", DOCUMENTATION_PATHS, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_every_documented_path_and_benchmark_exists():
    paths = re.findall(r"`((?:backends|bench|docker|kernels|server|tests)/[\w./]+)`", MANUAL)
    paths += (f"bench/{name}" for name in re.findall(r"-m bench\.(\w+)", MANUAL))
    assert len(paths) > 20
    assert [
        path
        for path in paths
        if not (REPOSITORY_ROOT / path).exists() and not (REPOSITORY_ROOT / f"{path}.py").exists()
    ] == []


def test_every_option_setting_and_field_is_documented():
    parameters = [parameter for command in command_group.commands.values() for parameter in command.params]
    options = {parameter.name: parameter.opts[0] for parameter in parameters if isinstance(parameter, click.Option)}
    assert len(options) > 20
    settings = {*OcrSettings.model_fields, *ServerSettings.model_fields, *OcrForm.model_fields}
    assert [
        name
        for name in {*settings, *options}
        if find_undocumented([name]) and find_undocumented([options.get(name, name)])
    ] == []


def test_documented_metrics_equal_exposed_metrics(granite_processor):
    with start_live_server(ScriptedBackend(granite_processor).model) as server:
        exposed = set(re.findall(r"# TYPE longread_(\w+)", server.http_client.get("/metrics").text))
    rows = re.search(r"(?s)\n## Metrics\n.*?\n## ", MANUAL)[0].split("\n| ")[2:]
    assert {name for row in rows for name in re.findall(r"`(\w+)[{`]", row.split(" |")[0])} == exposed
