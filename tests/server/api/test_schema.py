"""Property-based tests of the API: Schemathesis generates requests from the server's OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.live_server import API_KEY


@pytest.mark.parametrize("example_count", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_generated_requests_get_no_server_error_and_conform_to_schema(server, tmp_path, example_count):
    program = Path(sys.executable).with_name("schemathesis")
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    phases = "fuzzing" if example_count < 100 else "coverage,fuzzing,stateful"
    options = f"--checks={checks}", f"--phases={phases}", f"--max-examples={example_count}", "--seed=1"
    command = [program, "run", f"{server.url}/openapi.json", f"--header=Authorization: Bearer {API_KEY}", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    for file in server.http_client.get("/v1/files").json()["data"]:
        server.http_client.delete(f"/v1/files/{file['id']}")
    assert result.returncode == 0, result.stdout
