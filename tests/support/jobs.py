"""A client of the jobs routes."""

import json


def submit_job(client, file, **fields):
    return client.post("/jobs", files={"file": file}, data=fields).raise_for_status().json()


def iter_job_events(client, job_path, headers=None):
    """Yield the name, id and data of each server-sent event."""
    with client.stream("GET", f"{job_path}/events", headers=headers) as response:
        fields = {}
        for line in response.raise_for_status().iter_lines():
            if line:
                name, _, fields[name] = line.partition(": ")
            elif "data" in fields:
                yield fields["event"], fields.get("id"), json.loads(fields["data"])
                fields = {}


def wait_for_job_end(client, job):
    name, _, job = [*iter_job_events(client, f"/jobs/{job['id']}")][-1]
    assert name == "end"
    return job
