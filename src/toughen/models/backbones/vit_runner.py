"""Running the quantized transformer on a CPU with the faster of two implementations, whose results are equal."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch

from toughen.core.threads import map_in_threads
from toughen.models.backbones.quantized_vit import build_vit_graph, create_session
from toughen.models.backbones.vit import VisionTransformer


class VitRunner:
    """Computes a transformer's tokens in 8-bit integers. It can be called from several threads at once.

    A first call with a single image runs the ONNX graph, because that image could not repay the import of numba.

    Args:
        vit: The network.
        is_resizable: Whether images may have any height and width that are multiples of the patch size.
    """

    def __init__(self, vit: VisionTransformer, is_resizable: bool = False) -> None:
        self._vit = vit
        self._is_resizable = is_resizable
        self._lock = threading.Lock()
        self._run_batch: Callable[[np.ndarray], np.ndarray] | None = None
        self._has_tried_kernel = False

    def compute_tokens(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the network's output (2, token count, dim) for each of `images`, normalized float32 (3, H, W)."""
        run_batch = self._select_implementation(len(images))
        return list(map_in_threads(lambda image: run_batch(image[None])[0], images))

    def _select_implementation(self, image_count: int) -> Callable[[np.ndarray], np.ndarray]:
        with self._lock:
            if not self._has_tried_kernel and (image_count > 1 or self._run_batch is not None):
                self._has_tried_kernel = True
                if is_avx2_kernel_preferred():
                    from toughen.models.backbones.avx2_vit import Avx2Vit

                    self._run_batch = Avx2Vit(self._vit, self._is_resizable)
            if self._run_batch is None:
                session = create_session(build_vit_graph(self._vit, self._is_resizable))
                self._run_batch = lambda batch: session.run(None, {"images": batch})[0]
            return self._run_batch


def is_avx2_kernel_preferred() -> bool:
    """Return whether `Avx2Vit` can run, and onnxruntime has no wider or dedicated 8-bit instructions to outrun it."""
    capabilities = torch.cpu.get_capabilities()
    if not capabilities.get("avx2") or capabilities.get("avx_vnni") or capabilities.get("avx512_bw"):
        return False
    from toughen.models.backbones.int8_linear import can_compile_kernel

    return can_compile_kernel()
