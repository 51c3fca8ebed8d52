"""One subpackage for each host library. None imports another; vLLM and SGLang share `serving`."""
