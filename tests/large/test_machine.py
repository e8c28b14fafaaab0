"""The cores and memory that a race may use, under limits laid out as Linux shows them."""

import types

import psutil
import pytest

from jaxrace._runtime import machine

GIB = 2**30
UNLIMITED_V1 = 2**63 - 4096


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """From a process's cgroups, mounts and limit files to its cores and GiB, of 64 and 512."""
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=512 * GIB))
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(64), raising=False)

    def find(groups=(), mounts=(), files=None):
        mounted = [
            f"36 27 0:32 {root} {tmp_path}/{folder} rw shared:9 - {kind} cgroup {options}"
            for root, folder, kind, options in mounts
        ]
        listed = {"cgroup": "\n".join(groups), "mountinfo": "\n".join(mounted)} if groups else {}
        for name, text in (listed | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return machine.cores(), machine.host_memory() / GIB

    return find


V2 = [("/", "disk", "ext4", "rw"), ("/", "v2", "cgroup2", "rw,nsdelegate")]


def v1(root):
    return [(root, "mem", "cgroup", "rw,memory"), (root, "cpu", "cgroup", "rw,cpu,cpuacct")]


def test_without_cgroups_it_is_the_hardware_and_the_affinity(limits, monkeypatch):
    assert limits() == (64, 512)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 5, 9])
    assert limits() == (3, 512)
    monkeypatch.delattr(psutil.Process, "cpu_affinity")
    assert limits() == (64, 512)


def test_a_container_under_v2(limits):
    files = {"v2/memory.max": 2 * GIB, "v2/memory.high": "max", "v2/cpu.max": "150000 100000"}
    assert limits(["0::/"], V2, files) == (2, 2)


def test_the_tightest_ancestor_binds_a_scheduled_job_under_v2(limits):
    files = {
        "v2/slurm/cpu.max": "400000 100000",
        "v2/slurm/memory.max": 100 * GIB,
        "v2/slurm/job_7/memory.max": 16 * GIB,
        "v2/slurm/job_7/memory.high": 8 * GIB,
        "v2/slurm/job_7/task:0/memory.max": "max",
        "v2/slurm/job_7/task:0/cpu.max": "max 100000",
        "v2/slurm/job_8/memory.max": GIB,
    }
    assert limits(["0::/slurm/job_7/task:0"], V2, files) == (4, 8)


def test_a_scheduled_job_under_v1(limits):
    files = {
        "mem/memory.limit_in_bytes": UNLIMITED_V1,
        "mem/slurm/job_7/memory.limit_in_bytes": 16 * GIB,
        "mem/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1,
        "mem/batch/memory.limit_in_bytes": GIB,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/batch/cpu.cfs_quota_us": 150000,
        "cpu/batch/cpu.cfs_period_us": 50000,
    }
    groups = ["4:memory:/slurm/job_7/step_0", "2:cpu,cpuacct:/batch", "0::/"]
    assert limits(groups, v1("/") + V2, files) == (3, 16)


@pytest.mark.parametrize(
    ("group", "memory"), [("/docker/abc", 4), ("/docker/abc/inner", 3), ("/elsewhere", 4)]
)
def test_a_container_that_sees_only_its_own_part_under_v1(limits, group, memory):
    files = {"mem/memory.limit_in_bytes": 4 * GIB, "mem/inner/memory.limit_in_bytes": 3 * GIB}
    assert limits([f"4:memory:{group}"], v1("/docker/abc"), files) == (64, memory)


def test_limits_above_the_hardware_do_not_count(limits):
    files = {"v2/memory.max": 1024 * GIB, "v2/cpu.max": "12800000 100000"}
    assert limits(["0::/"], V2, files) == (64, 512)
