"""nixl_pair.py target|initiator DRAM|VRAM GPU: NIXL's libfabric back end writes checked data to a peer, and reads it back.

The two meet through files in the working directory.
"""

import ctypes
import pickle
import random
import sys
import time
from pathlib import Path
from typing import Any

from nixl_cu12 import nixl_agent, nixl_agent_config

role, kind, gpu = sys.argv[1], sys.argv[2], int(sys.argv[3])
DATA = random.Random(1).randbytes(8 << 20)
cuda = ctypes.CDLL("libcudart.so.12")


def copy(to: Any, source: Any) -> None:
    assert cuda.cudaMemcpy(to, source, ctypes.c_size_t(len(DATA)), 4) == 0


def registered(contents: bytes) -> ctypes.c_void_p:
    pointer = ctypes.c_void_p()
    allocate = cuda.cudaMalloc if kind == "VRAM" else cuda.cudaMallocHost
    assert allocate(ctypes.byref(pointer), ctypes.c_size_t(len(DATA))) == 0
    copy(pointer, contents.ljust(len(DATA)))
    assert agent.register_memory([(pointer.value, len(DATA), gpu, "")], kind)
    return pointer


def check(pointer: ctypes.c_void_p) -> None:
    found = ctypes.create_string_buffer(len(DATA))
    copy(found, pointer)
    assert found.raw == DATA


def publish(name: str, value: Any) -> None:
    Path(name + ".draft").write_bytes(pickle.dumps(value))
    Path(name + ".draft").rename(name)


def wait_for(name: str) -> Any:
    while not Path(name).exists():
        time.sleep(0.02)
    value = pickle.loads(Path(name).read_bytes())
    Path(name).unlink()
    return value


def transfer(operation: str, local: ctypes.c_void_p, remote: int, notice: bytes) -> None:
    lists = [agent.get_xfer_descs([(address, len(DATA), gpu)], kind) for address in (local.value, remote)]
    handle = agent.initialize_xfer(operation, *lists, "target", notice)
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    assert state == "DONE"
    agent.release_xfer_handle(handle)


assert cuda.cudaSetDevice(gpu) == 0
agent = nixl_agent(role, nixl_agent_config(backends=["LIBFABRIC"]))
if role == "target":
    window = registered(b"")
    publish("window", (agent.get_agent_metadata(), window.value))
    agent.add_remote_agent(wait_for("metadata"))
    publish("ready", True)
    while not agent.check_remote_xfer_done("initiator", b"written"):
        time.sleep(0.001)
    check(window)
    while not Path("done").exists():
        agent.get_new_notifs()
    wait_for("done")
else:
    source, back = registered(DATA), registered(b"")
    publish("metadata", agent.get_agent_metadata())
    metadata, address = wait_for("window")
    agent.add_remote_agent(metadata)
    wait_for("ready")
    transfer("WRITE", source, address, b"written")
    transfer("READ", back, address, b"")
    publish("done", True)
    check(back)
print("checked", len(DATA))
