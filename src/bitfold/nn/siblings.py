"""Finds the projections that a module most likely applies to one input. A wrong guess costs time, never correctness."""

from collections.abc import Iterator

from torch import nn

from bitfold.nn.linear import PackedLinear

# Words in a layer's name, in the order of their rows in the merged matrix.
_ROLES = (
    ("q", "k", "v"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate", "up"),
    ("w1", "w3"),
    ("0", "1"),
)
_CROSS = ("cross", "encoder_attn", "encdec")


def _role(name: str) -> tuple[tuple[int, str], int] | None:
    """A key that siblings share, and this one's place among them."""
    words = name.split("_")
    for kind, roles in enumerate(_ROLES):
        for at, word in enumerate(words):
            # Numbers count only in T5's wi_0 and wi_1: elsewhere they are layers that follow one another.
            if word in roles and (not word.isdigit() or words[0] == "wi"):
                return (kind, "_".join([*words[:at], "*", *words[at + 1 :]])), roles.index(word)
    return None


def find(root: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Linear]]]:
    """Each parent, with a run of its layers that could be merged."""
    for path, parent in root.named_modules():
        crossing = getattr(parent, "is_cross_attention", False) is True or any(w in path.lower() for w in _CROSS)
        runs: dict[object, dict[int, nn.Linear]] = {}
        for name, child in parent.named_children():
            layer = getattr(child, "base_layer", child)  # under a PEFT adapter
            if type(layer) not in (nn.Linear, PackedLinear) or not (role := _role(name)):
                continue
            if "forward" in vars(layer):  # already wrapped, as by accelerate, around the class's present forward
                continue
            key, place = role
            if not (crossing and place == 0 and len(_ROLES[key[0]]) == 3):  # there, queries have their own input
                runs.setdefault((key, layer.in_features, layer.bias is None), {})[place] = layer
        for run in runs.values():
            if len(run) > 1:
                yield parent, [run[place] for place in sorted(run)]
