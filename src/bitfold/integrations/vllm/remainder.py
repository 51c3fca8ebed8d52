"""The layers that a quantized checkpoint leaves in bf16. The quantized ones stay the engine's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from bitfold.config import BitfoldConfig
from bitfold.integrations.vllm import methods

_UNQUANTIZED = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod, type(None))


@contextmanager
def claimed(quantizer: Any, config: BitfoldConfig) -> Iterator[None]:
    """Inside, a layer that the quantizer declines is built with Bitfold's method.

    It cannot wait until the model is built: models see an unquantized method, and give its weight to their own kernels.
    """
    if quantizer is None:  # a plain draft
        yield
        return
    ask = quantizer.get_quant_method

    def get_quant_method(layer: Any, prefix: str) -> Any:
        theirs = ask(layer, prefix)
        if type(theirs) not in _UNQUANTIZED:
            return theirs
        return methods.choose(layer, prefix, config, theirs) or theirs

    quantizer.get_quant_method = get_quant_method
    try:
        yield
    finally:
        del quantizer.get_quant_method
