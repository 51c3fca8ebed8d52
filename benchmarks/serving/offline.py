"""The offline engines of vLLM and SGLang, behind one interface and with like settings."""

import os
from argparse import Namespace
from typing import Any

from comparison import SETTINGS


class Vllm:
    """vLLM's offline engine, compiled and with its CUDA graphs."""

    def __init__(self, model: str, quantization: str | None, arguments: Namespace) -> None:
        from vllm import LLM
        from vllm.platforms import current_platform

        self._llm = LLM(
            model,
            quantization=quantization,
            skip_tokenizer_init=True,
            gpu_memory_utilization=0.05,
            attention_config={"backend": arguments.attention},
            **self._settings(model, arguments),
        )
        self.gpu = current_platform.get_device_name()
        self.facts = {"cache_tokens": self._llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens}

    def _settings(self, model: str, arguments: Namespace) -> dict[str, Any]:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(model)
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return SETTINGS | {"enable_prefix_caching": False, "kv_cache_memory_bytes": arguments.cache * token_bytes}

    def generate(self, prompts: list[list[int]], replies: list[int], **more: Any) -> Any:
        from vllm import SamplingParams

        more |= {"temperature": 0, "ignore_eos": True, "detokenize": False}
        sampling = [SamplingParams(max_tokens=new, **more) for new in replies]
        return self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    def likeliest(self, prompt: list[int]) -> dict[int, float]:
        entries = self.generate([prompt], [4], logprobs=20)[0].outputs[0].logprobs[0]
        return {token: entry.logprob for token, entry in entries.items()}

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


class VllmOnMixedLoads(Vllm):
    """vLLM in the caller's process, with its own defaults. Its weights and KV cache share a fixed memory."""

    def __init__(self, model: str, quantization: str | None, arguments: Namespace) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        super().__init__(model, quantization, arguments)

    def _settings(self, model: str, arguments: Namespace) -> dict[str, Any]:
        memory = {"worker_cls": "workers.BudgetedWorker", "kv_cache_memory_bytes": round(arguments.memory * 1e9)}
        return SETTINGS | memory | {"max_model_len": 16384, "max_cudagraph_capture_size": None}


class Sglang:
    """SGLang's offline engine, with its CUDA graphs."""

    def __init__(self, model: str, quantization: str | None, arguments: Namespace) -> None:
        from sglang import Engine
        from sglang.srt.utils import get_device_name

        self._engine = Engine(
            model_path=model,
            quantization=quantization,
            skip_tokenizer_init=True,
            disable_radix_cache=True,
            max_total_tokens=arguments.cache,
            mem_fraction_static=0.95,  # of what is free as it starts, which the other engines then share
            context_length=SETTINGS["max_model_len"],
            max_running_requests=SETTINGS["max_num_seqs"],
            chunked_prefill_size=SETTINGS["max_num_batched_tokens"],
            cuda_graph_bs_decode=[2**power for power in range(9)],
            cuda_graph_bs_prefill=[2**power for power in range(5, 11)],
            attention_backend=arguments.attention,
            sampling_backend="pytorch",  # greedy sampling is the same in all
            grammar_backend="none",
            log_level="info",
        )
        self.gpu, self.facts = get_device_name(), {}

    def generate(self, prompts: list[list[int]], replies: list[int], **more: Any) -> Any:
        sampling = [{"temperature": 0, "max_new_tokens": new, "ignore_eos": True} for new in replies]
        answers = self._engine.generate(input_ids=prompts, sampling_params=sampling, **more)
        if [answer["meta_info"]["completion_tokens"] for answer in answers] != replies:
            raise SystemExit("SGLang cut an answer short, so its time would mean nothing.")
        return answers

    def likeliest(self, prompt: list[int]) -> dict[int, float]:
        (answer,) = self.generate([prompt], [4], return_logprob=True, top_logprobs_num=20)
        return {token: logprob for logprob, token, _ in answer["meta_info"]["output_top_logprobs"][0]}

    def close(self) -> None:
        self._engine.shutdown()


HOSTS = {"vllm": Vllm, "vllm-mixed": VllmOnMixedLoads, "sglang": Sglang}
