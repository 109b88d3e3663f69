"""The thread count respects a container's CPU quota."""

import builtins
import io
import os
import sys

import pytest

from fewshift.utils.parallel import count_usable_cpus, get_thread_count

QUOTA_FILE = "/sys/fs/cgroup/cpu.max"


@pytest.fixture
def host_with_64_cpus(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.delitem(sys.modules, "torch", raising=False)  # its thread count is also a limit
    for name in ("OMP_NUM_THREADS", "LOKY_MAX_CPU_COUNT"):
        monkeypatch.delenv(name, raising=False)
    count_usable_cpus.cache_clear()
    yield
    count_usable_cpus.cache_clear()


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux cgroups")
@pytest.mark.parametrize(("quota", "expected"), [("300000", 3), ("50000", 1), ("max", 64)])
def test_thread_count_respects_cgroup_quota(host_with_64_cpus, monkeypatch, quota, expected):
    real_open, real_exists = open, os.path.exists

    def open_with_quota(path, *args, **kwargs):
        if path == QUOTA_FILE:
            return io.StringIO(f"{quota} 100000\n")
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", open_with_quota)
    monkeypatch.setattr(os.path, "exists", lambda path: path == QUOTA_FILE or real_exists(path))
    assert get_thread_count() == expected
