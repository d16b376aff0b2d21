"""Prints the EGL index of the GPU that is CUDA device 0 in this environment. The two orders may differ."""

import ctypes

EGL_CUDA_DEVICE_NV = 0x323A


def main() -> None:
    get_function = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    get_function.restype, pointer, integer = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    list_devices = ctypes.CFUNCTYPE(integer, integer, pointer, pointer)(get_function(b"eglQueryDevicesEXT"))
    get_attribute = ctypes.CFUNCTYPE(integer, pointer, integer, pointer)(get_function(b"eglQueryDeviceAttribEXT"))
    devices, count, ordinal = (pointer * 64)(), integer(), ctypes.c_ssize_t()
    list_devices(len(devices), devices, ctypes.byref(count))
    for index in range(count.value):
        if get_attribute(devices[index], EGL_CUDA_DEVICE_NV, ctypes.byref(ordinal)) and ordinal.value == 0:
            return print(index)


if __name__ == "__main__":
    main()
