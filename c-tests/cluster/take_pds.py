"""take_pds.py SECONDS: takes every protection domain that the first device has left, and holds them."""

import ctypes
import itertools
import sys
import time

verbs = ctypes.CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = verbs.ibv_alloc_pd.restype = ctypes.c_void_p
context = ctypes.c_void_p(verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0])))
print("taken", next(count for count in itertools.count() if not verbs.ibv_alloc_pd(context)), flush=True)
time.sleep(int(sys.argv[1]))
