import pytest

from tests.compiler.portable.devices import need


@pytest.fixture(params=["opencl", "vulkan"])
def kind(request):
    return need(request.param)
