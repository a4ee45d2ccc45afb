"""The structures of XLA's C interface for custom calls, as far as kernels use them.

The names of the fields are those of `xla/ffi/api/c_api.h`, which jaxlib ships.
"""

import ctypes
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

VERSION = (0, 3)
METADATA_EXTENSION = 1
ERROR_INTERNAL = 13
INSTANTIATE = 0


def structure(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(name: str, /, **fields: Any) -> Any:
    return structure(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


Api_Version = _extensible("Api_Version", major_version=c_int32, minor_version=c_int32)
Metadata = structure("Metadata", struct_size=c_size_t, api_version=Api_Version, traits=c_int32)
Extension = structure("Extension", struct_size=c_size_t, type=c_int32, next=c_void_p)
Metadata_Extension = structure(
    "Metadata_Extension", extension_base=Extension, metadata=c_void_p
)
Buffer = _extensible("Buffer", dtype=c_int32, data=c_void_p)
Args = _extensible("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _extensible("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
Attrs = _extensible("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)
Scalar = structure("Scalar", dtype=c_int32, value=c_void_p)
TypeInfo = _extensible("TypeInfo", deleter=c_void_p)
State_Set_Args, State_Get_Args = (
    _extensible(name, ctx=c_void_p, stage=c_int32, type_id=c_void_p, state=c_void_p)
    for name in ("State_Set_Args", "State_Get_Args")
)
CallFrame = _extensible(
    "CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int32, args=Args, rets=Rets, attrs=Attrs
)
Error_Create_Args = _extensible("Error_Create_Args", message=c_void_p, errc=c_int32)
Error_Destroy_Args = _extensible("Error_Destroy_Args", error=c_void_p)
ThreadPool_Schedule_Args = _extensible(
    "ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p
)
ThreadPool_NumThreads_Args = _extensible(
    "ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p
)
Api = _extensible(
    "Api",
    api_version=Api_Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=c_void_p,
    unused_1=c_void_p,
    XLA_FFI_Error_Destroy=c_void_p,
    unused_2=c_void_p * 4,
    XLA_FFI_State_Set=c_void_p,
    XLA_FFI_State_Get=c_void_p,
    unused_3=c_void_p * 2,
    XLA_FFI_ThreadPool_Schedule=c_void_p,
    XLA_FFI_ThreadPool_NumThreads=c_void_p,
)
