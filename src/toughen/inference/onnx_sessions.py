"""Opening a stored ONNX graph in onnxruntime, so that it can read no file."""

import onnxruntime

from toughen.inference.model_archive import WEIGHTS_MEMBER

_FATAL_LOG_SEVERITY = 4


def open_session(graph: bytes, weights: bytes = b"\0", packs_weights: bool = True) -> onnxruntime.InferenceSession:
    """Create a CPU session that runs on the calling thread, since one image per thread scales best.

    Args:
        graph: A serialized ONNX model.
        weights: Its external data, which it names `WEIGHTS_MEMBER`. It is not copied, and must outlive the session.
        packs_weights: Whether to keep a second copy of the weights in the layout of the matrix kernels.

    Returns:
        The session.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Errors also arrive as exceptions.
    options.log_severity_level = _FATAL_LOG_SEVERITY
    # With this table, a graph that names any other file as its external data fails to load.
    options.add_external_initializers_from_files_in_memory([WEIGHTS_MEMBER], [weights], [len(weights)])
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    options.add_session_config_entry("session.disable_prepacking", str(int(not packs_weights)))
    return onnxruntime.InferenceSession(
        graph, options, ["CPUExecutionProvider"], read_config_from_model=False, enable_fallback=False
    )
