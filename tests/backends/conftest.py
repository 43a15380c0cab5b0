import os

import pytest

from asyncinfer.backends import get_backend

if "VK_DRIVER_FILES" in os.environ:
    # The provider reads this once, when it is registered.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


@pytest.fixture
def webgpu():
    if "VK_DRIVER_FILES" not in os.environ:
        pytest.skip("VK_DRIVER_FILES does not name a Vulkan driver, such as lavapipe")
    pytest.importorskip("onnxruntime_ep_webgpu")
    return get_backend("onnxruntime:webgpu")


@pytest.fixture
def openvino():
    pytest.importorskip("openvino")
    return get_backend("openvino")


@pytest.fixture
def onnxruntime():
    return get_backend("onnxruntime")


@pytest.fixture
def reference():
    return get_backend("reference")
