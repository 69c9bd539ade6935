"""PoCL and lavapipe, or whichever device a machine lists first."""

from tests.compiler.codegen.models import hardware
from tests.servers import program

_PACKAGES = {"opencl": "ocl-icd-libopencl1 and pocl-opencl-icd", "vulkan": "mesa-vulkan-drivers"}


def need(kind):
    if not hardware().devices_of(kind):
        program(f"a device for {kind}", _PACKAGES[kind])
    return kind
