"""The bookkeeping kernels of vLLM 0.35's CPU runner, for greedy decoding with no draft tokens."""

import torch


def _requests(rows, starts):
    """Each request's row in the runner's state, and where its tokens start and end in the batch."""
    starts = starts.tolist()
    return zip(rows.tolist(), starts, starts[1:], strict=False)


def gather_block_table_cpu(table, output, rows, *_):
    output[: len(rows)] = table[rows]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for row, first, end in _requests(rows, starts):
        slots[first:end] = table[row, positions[first:end] // size] * size + positions[first:end] % size


def prepare_prefill_inputs_cpu(inputs, lookahead, rows, starts, tokens, prompt_lengths, done):
    for row, first, end in _requests(rows, starts):
        if done[row] < prompt_lengths[row]:
            inputs[first:end] = tokens[row, done[row] :][: end - first]


def get_prompt_logprobs_token_ids_cpu(count, starts, rows, done, tokens):
    return torch.cat(
        [tokens[row, done[row] + 1 :][: end - first] for row, first, end in _requests(rows, starts)]
    ).long()


def prepare_pos_seq_lens_cpu(rows, starts, done, positions, lengths):
    lengths.zero_()
    for number, (row, first, end) in enumerate(_requests(rows, starts)):
        positions[first:end] = done[row] + torch.arange(end - first)
        lengths[number] = done[row] + end - first


def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, starts, lengths, prompt_lengths, *_):
    for number, (row, _, end) in enumerate(_requests(rows, starts)):
        if lengths[number] > prompt_lengths[row]:
            inputs[end - 1] = sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(dim=-1)


def post_update_cpu(rows, done, last, counts, sampled, how_many, rejected, starts, tokens, lengths):
    for number, row in enumerate(rows.tolist()):
        if row >= 0 and how_many[number]:
            last[row] = tokens[row, lengths[row]] = sampled[number, 0]
            lengths[row] += 1
        if row >= 0 and starts is not None:
            done[row] += starts[number + 1] - starts[number]


def apply_logit_bias_cpu(*_):
    """Only the warm-up asks for a bias, and it discards the result."""
