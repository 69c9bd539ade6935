"""Vulkan, for a TVM that was built with its SPIR-V generator."""

from tensorkiln_compiler.backends.gpu import Gpu
from tensorkiln_compiler.backends.portable.shader import Shader


class Vulkan(Gpu):
    dialect = Shader("vulkan")
    device = "A Vulkan device"
