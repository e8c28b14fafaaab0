import shlex
import subprocess
import textwrap

import jax
import numpy as np
import pytest
import xarray as xr
from large import processes
from large.sweep_script import sweep_race

import jaxrace

pytest.importorskip("h5netcdf")

OPTIONS = {"steps": 4000, "seeds": 19, "rates": 1501}


@pytest.fixture(scope="module")
def on_one_device():
    with jax.default_device(jax.devices("cpu")[0]):
        return sweep_race(**OPTIONS).data


def test_3_and_8_devices_give_the_race_of_one(tmp_path, on_one_device):
    code = f"""
        jax.config.update("jax_num_cpu_devices", 8)
        for name, devices in dict(all=None, three=3, last=jax.devices()[-1:]).items():
            result = sweep_race(**{OPTIONS}, devices=devices)
            result.save(name + ".nc")
            plan = sweep_race(**{OPTIONS}, devices=devices, call=jaxrace.plan)
            used = set().union(*(x.output_shardings.run.step.device_set for x in plan.compile()))
            assert plan.devices_used == len(used)
            print(*sorted(device.id for device in used))
        with jax.default_device(jax.devices()[5]):
            print(sweep_race(steps=3, keep="none").final_params("Adam").device.id)
    """
    printed = processes.finish(processes.start(code, tmp_path)).splitlines()
    assert printed == ["0 1 2 3 4 5 6 7", "0 1 2", "7", "5"]
    for name in ("all", "three", "last"):
        xr.testing.assert_identical(jaxrace.load(tmp_path / f"{name}.nc").data, on_one_device)


# gloo binds to the host name's address, so the processes get a network that has only loopback.
ISOLATED = ["unshare", "--net", "--uts", "sh", "-c"]
SET_UP = "ip link set lo up && hostname localhost"


def in_two_processes(code, cwd, **environment):
    """What both printed. The code has its `rank`."""
    probe = subprocess.run(
        f"{shlex.join(ISOLATED)} '{SET_UP}'", shell=True, capture_output=True, text=True
    )
    if probe.returncode:
        pytest.skip(f"No network namespace can be made here: {probe.stderr.strip()}")
    code = "rank = int(sys.argv[1])\njoin_hosts(rank, 8476)\n" + textwrap.dedent(code)
    python = shlex.join(["timeout", "170", *processes.command(code)])
    both = f"{SET_UP} && {{ {python} 0 & {python} 1 && wait $!; }}"
    environment = {**processes.ENVIRONMENT, **environment}
    return subprocess.check_output([*ISOLATED, both], cwd=cwd, env=environment, text=True)


def test_two_processes_share_a_race_and_its_checkpoint(tmp_path, on_one_device):
    code = f"""
        from jaxrace._runtime.execute import Execution
        ran, run_job = [], Execution._run_job
        Execution._run_job = lambda self, job, *rest: (ran.append(job), run_job(self, job, *rest))
        for name in ("first", "again"):
            result = sweep_race(**{OPTIONS}, checkpoint="folder")
            result.save(f"{{name}}{{rank}}.nc")
            assert ran and sorted(ran) == list(range(rank, max(ran) + 1, 2)), ran
        alone = sweep_race(steps=5 + rank, devices=jax.local_devices())
        assert alone.data.attrs["steps"] == 5 + rank
        try:
            sweep_race(steps=5 + rank)
        except ValueError as error:
            print(error)
    """
    printed = in_two_processes(code, tmp_path)
    assert printed.count("same arguments") == 2
    first, *others = (jaxrace.load(path).data for path in tmp_path.glob("*.nc"))
    assert len(others) == 3
    for other in others:
        xr.testing.assert_identical(other, first)
    # Two processes plan other tiles than one, so compare the runs that do not amplify rounding.
    calm = first["learning_rate"] < 1e-3 * np.where(first["entry"] == "Adam", 2, 0.5)
    np.testing.assert_allclose(first["loss"][calm], on_one_device["loss"][calm], rtol=1e-3)


def test_unlike_hosts_make_one_plan_or_are_refused_first(tmp_path):
    code = """
        from unittest import mock
        from jaxrace._compiler import compat
        from jaxrace._runtime.plan import steered
        # One host has the kernel and the other more memory, and the rows arrive out of order.
        gather = compat.gather_from_all_processes
        compat.gather_from_all_processes = lambda message: gather(message)[::-1]
        with steered(platform="gpu", has_kernel=rank == 0, light_seconds=0):
            options = dict(seeds=50, rates=300, memory=f"{1 + 9 * rank}MB")
            print(sweep_race(**options, call=jaxrace.plan), file=open(f"plan{rank}", "w"))
            sweep_race(**options).save(f"{rank}.nc")
        sweep_race(seeds=50, rates=300, devices=jax.local_devices()).save(f"alone{rank}.nc")
        kind = property(lambda _: ["NVIDIA A100", "NVIDIA H100"][rank])
        with mock.patch.object(jax.Device, "device_kind", kind):
            try:
                sweep_race()
            except ValueError as error:
                print(error)
    """
    printed = in_two_processes(code, tmp_path)
    assert printed.count("must have the same kind of device") == 2
    assert (tmp_path / "plan0").read_text() == (tmp_path / "plan1").read_text()
    first, second, alone = (jaxrace.load(tmp_path / f"{x}.nc").data for x in (0, 1, "alone1"))
    xr.testing.assert_identical(first, second)
    calm = first["learning_rate"] < 5e-4
    np.testing.assert_allclose(first["loss"][calm], alone["loss"][calm], rtol=1e-3)


def test_a_host_waits_for_a_slow_one_beyond_the_limit_of_a_gather(tmp_path):
    code = f"""
        from jaxrace._runtime.block import Block
        from jaxrace._runtime.plan import steered
        close, pauses = Block.close, [13 * rank]
        Block.close = lambda *a: (time.sleep(pauses.pop() if pauses else 0), close(*a))
        with steered(meeting_seconds=0.5):
            print("%d seeds" % sweep_race(**{OPTIONS}).data.sizes["seed"])  # whole, as both print
    """
    printed = in_two_processes(code, tmp_path, XLA_FLAGS="--xla_cpu_collective_timeout_seconds=10")
    assert printed.count("19 seeds") == 2
