"""CPU and memory limits, read from a fake cgroup directory."""

import psutil
import pytest

from longread_backends.host_resources import get_free_host_memory_bytes, get_usable_cpu_count


@pytest.mark.parametrize(("cpu_max", "expected_count"), [("50000 100000", 1), ("max 100000", psutil.cpu_count())])
def test_cpu_count_is_capped_by_cgroup_quota(tmp_path, cpu_max, expected_count):
    (tmp_path / "cpu.max").write_text(cpu_max)
    assert get_usable_cpu_count(tmp_path) == expected_count


def test_free_memory_is_capped_by_cgroup_limit(tmp_path):
    (tmp_path / "memory.max").write_text(str(psutil.Process().memory_info().rss + 10**8))
    assert get_free_host_memory_bytes(tmp_path) == pytest.approx(10**8, rel=0.1)
