"""transformers' greedy and sampling loop, with each step queued before the host looks at the last one's token."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from bitfold.integrations.transformers.generation import checks
from bitfold.integrations.transformers.generation.steps import Steps
from bitfold.runtime import graphs


class _Report:
    """Brings a step's tokens to the host without waiting for the work queued after them."""

    def __init__(self, like: Tensor) -> None:
        self._host = torch.empty(2, len(like), dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self._sent = torch.cuda.Event() if like.is_cuda else None

    def send(self, tokens: Tensor, unfinished: Tensor) -> None:
        self._host.copy_(torch.stack([tokens, unfinished]), non_blocking=True)
        if self._sent:
            self._sent.record()

    def receive(self) -> tuple[Tensor, bool]:
        """The tokens, and whether any sequence goes on."""
        if self._sent:
            self._sent.synchronize()
        return self._host[0].clone(), bool(self._host[1].any())


def _choose(scores: Tensor, sampling: bool) -> Tensor:
    if not sampling:
        return scores.argmax(dim=-1)
    with graphs.GENERATOR_LOCK:
        return torch.multinomial(scores.softmax(dim=-1), num_samples=1).squeeze(1)


def sample(model: Any, input_ids: Tensor, **arguments: Any) -> Any:
    """Stands in for `GenerationMixin._sample`, for a call that `checks.obstacle` has passed."""
    settings, streamer = arguments["generation_config"], arguments.get("streamer")
    process, criteria = arguments["logits_processor"], arguments["stopping_criteria"]
    kwargs = {name: value for name, value in arguments.items() if name not in checks.LOOP_ARGUMENTS}
    key, detailed = checks.cache_key(kwargs), settings.return_dict_in_generate
    all_scores: Any = () if detailed and settings.output_scores else None
    all_logits: Any = () if detailed and settings.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    longest = criteria.max_length or 1 << 30
    unfinished = input_ids.new_ones(len(input_ids), dtype=torch.long)

    with ExitStack() as stack:
        recorder = None
        if input_ids.is_cuda:
            stack.enter_context(torch.cuda.device(input_ids.device))
            recorder = stack.enter_context(graphs.recorder(input_ids.get_device()))
        watchful = any(
            not type(each).__module__.startswith("transformers.")
            for each in (*process, *criteria, *filter(None, [streamer]))
        )
        steps, report = Steps(model, kwargs, longest - input_ids.shape[1] - 1, recorder, watchful), _Report(unfinished)
        stack.callback(steps.close, detailed or getattr(kwargs[key], "_is_user_defined", False))
        logits, going = steps.prompt(input_ids, settings), True
        while going:
            steps.keep()
            raw = logits.to(torch.float32, copy=True)
            scores = process(input_ids, raw)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, raw)
            tokens = _choose(scores, settings.do_sample)
            if pads:
                tokens = torch.where(unfinished.bool(), tokens, settings._pad_token_tensor)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
            unfinished = unfinished & ~criteria(input_ids, all_scores)
            report.send(tokens, unfinished)
            if ahead := input_ids.shape[1] < min(longest, steps.last_safe_length + 1):
                logits = steps.step(tokens)  # for nothing, if every sequence turns out to have ended
            on_host, going = report.receive()
            if streamer is not None:
                streamer.put(on_host)
            if going and not ahead:
                logits = steps.step(tokens)

    if streamer is not None:
        streamer.end()
    if not detailed:
        return input_ids
    return GenerateDecoderOnlyOutput(input_ids, all_scores, all_logits, **{key: kwargs[key]})  # type: ignore[arg-type]
