"""A platform on which SGLang uses its own plain-torch kernels, since its wheel has none compiled for a CPU."""

import probe


def platform():
    return "sglang_platform.PlainTorch"


def register():
    from sglang.srt.model_loader.loader import DefaultModelLoader

    probe.watch(DefaultModelLoader, "load_model")
