import onnxruntime

from graphdbg.backends.onnx.replay.options import providers_like

NAMES = ["CUDAExecutionProvider", "CPUExecutionProvider"]


def test_the_second_session_captures_no_device_graph():
    given = {NAMES[0]: {"device_id": "1", "enable_cuda_graph": "1"}}
    found = providers_like(NAMES, given, onnxruntime.SessionOptions())
    assert found == {NAMES[0]: {"device_id": "1"}, NAMES[1]: {}}


def test_it_does_not_ask_for_the_cpu_where_that_is_forbidden():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    assert list(providers_like(NAMES, {}, options)) == NAMES[:1]
