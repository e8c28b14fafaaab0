"""Cards to compile for on a machine that has none, and counts of what the compilers make."""

import collections
import functools
import importlib.util
import re
import subprocess
from pathlib import Path

import jax
from jax.experimental import topologies

# From NVIDIA's data sheets for the SXM cards with 80 GB.
_CARDS = {
    "H100": {
        "major": 9,
        "cores": 132,
        "lanes": 128,
        "ghz": 1.98,
        "tb_s": 3.35,
        "l2": 50,
        "kb": 228,
    },
    "A100": {"major": 8, "cores": 108, "lanes": 64, "ghz": 1.41, "tb_s": 2.04, "l2": 40, "kb": 164},
}
_LAUNCH = re.compile(r" (?:fusion|custom-call|copy|sort)\(")
_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?);|^(\.L_\w+):", re.MULTILINE)


@functools.cache
def devices(name, count=1):
    card = _CARDS[name]
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {name}"
        runtime_version {{ major: 12 minor: 9 }}
        dnn_version_info {{ major: 9 minor: 7 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {card["major"]} }}
            core_count: {card["cores"]}
            fpus_per_core: {card["lanes"]}
            clock_rate_ghz: {card["ghz"]}
            device_memory_size: {79 << 30}
            memory_bandwidth: {int(card["tb_s"] * 1e12)}
            l2_cache_size: {card["l2"] << 20}
            shared_memory_per_core: {card["kb"] << 10}
            shared_memory_per_block_optin: {card["kb"] - 1 << 10}
            shared_memory_per_block: {48 << 10}
            registers_per_core_limit: {1 << 16}
            registers_per_block_limit: {1 << 16}
            threads_per_core_limit: 2048
            threads_per_block_limit: 1024
            threads_per_warp: 32
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: {2**16 - 1}
            block_dim_limit_z: {2**16 - 1}
        }}"""
    jax.devices()  # This loads the CUDA plugin.
    found = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return found.devices


Loop = collections.namedtuple("Loop", "launches waits trips is_innermost")


def loops(compiled):
    """For one turn of each loop: its launches, and its waits for the host. `trips` may be None."""
    text = compiled.as_text()
    bodies = {x.split(" ", 1)[0]: x for x in text.split("\n%")[1:]}

    def within(name):
        body = bodies[name].split("\n}")[0]
        called = re.findall(r"(?:body|to_apply|_computations?)=(\{.*?\}|%[\w.-]+)", body)
        inner = re.findall(r"%([\w.-]+)", " ".join(called))
        return body + "".join(map(within, inner))

    found = []
    for name, rest in re.findall(r" while\(.*body=%([\w.-]+)(.*)", text):
        own, trips = bodies[name].split("\n}")[0], re.search(r'trip_count":\{"n":"(\d+)', rest)
        launches, waits = len(_LAUNCH.findall(own)), own.count(" conditional(")
        found.append(Loop(launches, waits, trips and int(trips[1]), " while(" not in within(name)))
    return found


Kernel = collections.namedtuple("Kernel", "registers spilled_bytes instructions")


def kernel(ptx):
    """The machine code of a dumped kernel. `instructions` are those of one turn of its step."""
    cubin = ptx.with_suffix(".cubin")
    # The assembler may be older than the compiler, whose newer instructions go unused.
    ptx.write_text(re.sub(r"^\.version .*", ".version 8.7", ptx.read_text(), flags=re.MULTILINE))
    report = _tool("ptxas", "--verbose", "--gpu-name=sm_90a", f"--output-file={cubin}", ptx).stderr
    lines = _INSTRUCTION.findall(_tool("nvdisasm", "--print-code", cubin).stdout)
    labels = {label: at for at, (_, label) in enumerate(lines) if label}
    jumps = [(at, re.search(r"BRA.*`\((\.L_\w+)\)", text)) for at, (text, _) in enumerate(lines)]
    spans = [(labels[to[1]], at) for at, to in jumps if to and labels[to[1]] < at - 1]
    inner = [(a, b) for a, b in spans if not any(a <= c and d < b for c, d in spans)]
    turn = max(([x for x, _ in lines[a : b + 1] if x] for a, b in inner), key=len)
    registers, spilled = (re.search(rf"(\d+) {x}", report) for x in ("registers", "bytes spill"))
    return Kernel(int(registers[1]), int(spilled[1]), turn)


def _tool(name, *arguments):
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    program = next(path for root in roots for path in Path(root).glob(f"*/bin/{name}"))
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=True)
