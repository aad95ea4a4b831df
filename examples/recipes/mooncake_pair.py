"""mooncake_pair.py target|initiator: Mooncake's transfer engine writes checked data to a peer, and reads it back.

The two meet through files in the working directory, and over loopback.
"""

import ctypes
import random
import sys
import time
from pathlib import Path

from mooncake.engine import TransferEngine

SIZES = [1, 4096, 65537, 3 << 20] * 8
DATA = random.Random(1).randbytes(sum(SIZES))


def publish(name: str, text: str) -> None:
    Path(name + ".draft").write_text(text)
    Path(name + ".draft").rename(name)


def wait_for(name: str) -> str:
    while not Path(name).exists():
        time.sleep(0.02)
    text = Path(name).read_text()
    Path(name).unlink()
    return text


def registered(contents: bytes) -> "ctypes.Array[ctypes.c_char]":
    buffer = ctypes.create_string_buffer(contents, len(DATA))
    assert engine.register_memory(ctypes.addressof(buffer), len(DATA)) == 0
    return buffer


def pieces(start: int) -> list[int]:
    return [start + sum(SIZES[:index]) for index in range(len(SIZES))]


engine = TransferEngine()
assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "efa", "") == 0
if sys.argv[1] == "target":
    window = registered(b"")
    publish("window", f"127.0.0.1:{engine.get_rpc_port()} {ctypes.addressof(window)}")
    wait_for("done")
    assert window.raw == DATA
else:
    source, copy = registered(DATA), registered(b"")
    peer, address = wait_for("window").split()
    remote = pieces(int(address))
    assert engine.batch_transfer_sync_write(peer, pieces(ctypes.addressof(source)), remote, SIZES) == 0
    assert engine.batch_transfer_sync_read(peer, pieces(ctypes.addressof(copy)), remote, SIZES) == 0
    publish("done", "")
    assert copy.raw == DATA
print("checked", len(DATA))
