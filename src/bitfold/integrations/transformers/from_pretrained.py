"""The two callers of transformers' loader: its own `from_pretrained`, and `bitfold.from_pretrained`."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from bitfold.checkpoint import guard
from bitfold.checkpoint.finding import LOCATION_OPTIONS, location
from bitfold.checkpoint.selection import ADAPTER_CONFIG
from bitfold.errors import ArgumentError, BitfoldError
from bitfold.integrations.pretrained.request import Request, requested
from bitfold.integrations.transformers import adapters, method, reading
from bitfold.integrations.transformers.tickets import Abort, TicketLoad


def _unguarded_config(kind: Any, name: Any, options: dict[str, Any]) -> Any:
    """Reads the config as an Auto class does, and takes the arguments that override it out of `options`."""
    if isinstance(config := options.pop("config", None), PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        kept = (*LOCATION_OPTIONS, "proxies", "trust_remote_code", "dtype", "torch_dtype", "quantization_config")
        given = {key: options.pop(key) for key in [*options] if key not in kept}
        where = location(options)
        config, unused = kind.config_class.from_pretrained(config or name, return_unused_kwargs=True, **where, **given)
        options |= {key: value for key, value in unused.items() if key in given}
    guard.put(config, False)
    return config


def load_for_host(own: Callable[..., Any], kind: Any, name: Any, options: dict[str, Any]) -> Any:
    load, weights, where = getattr(options.get("quantization_config"), "load", None), name, location(options)
    if not load:
        with suppress(BitfoldError, TypeError):
            _, weights, where = adapters.find_base(name, where)
        if request := requested(weights, where, options):
            load = TicketLoad(request)
    config = _unguarded_config(kind, weights, options)
    if not load:
        return own(name, config=config, **options)
    load.prepare(config, options)
    try:
        result = own(name, config=config, **options | {"dtype": load.dtype, "quantization_config": method.carry(load)})
    except Abort as abort:
        raise abort.args[0] from abort.args[0].__cause__
    if options.get("output_loading_info"):
        result[1]["mismatched_keys"] = {*result[1]["mismatched_keys"], *load.mismatched.values()}
        result[1]["missing_keys"] = {*result[1]["missing_keys"]} - load.mismatched.keys()
    return result


def load(request: Request, kind: Any, adapter: adapters.Adapter | None = None, /, **options: Any) -> Any:
    """Finds the config and the class, and calls that class's own loader."""
    if kind is not None and PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ArgumentError("model_class must be one model's own class, such as T5EncoderModel, not an Auto class.")
    may_lack = [] if (given := options.pop("allow_missing", None)) is None else [given] if type(given) is str else given
    # There is no `True`: it would hide a wrong config as readily as an unused head.
    if not isinstance(may_lack, list | tuple | set) or not all(isinstance(each, str) for each in may_lack):
        raise ArgumentError('allow_missing takes names of tensors, or patterns such as "classifier.*".')
    checkpoint, load = request.checkpoint, TicketLoad(request, [*may_lack, *(adapter.whole_layers if adapter else ())])
    remote = location(options) if options.pop("trust_remote_code", None) else None
    if (config := options.pop("config", None)) is None:
        config, options = reading.read_config(checkpoint, remote, options)
    elif not isinstance(config, PreTrainedConfig):
        raise ArgumentError("config must be a transformers config object.")
    kind = kind or reading.model_class(checkpoint, config, remote, adapter.task if adapter else None)
    if type(config) is not kind.config_class and type(text := config.get_text_config()) is kind.config_class:
        config = text  # the language model alone, out of a vision-language checkpoint
    # An adapter is applied afterwards, once the vocabulary has been fitted to it.
    with checkpoint.readable_folder(without=[ADAPTER_CONFIG]) as folder:
        load.sees_weights &= folder == checkpoint.folder
        result = kind.from_pretrained(str(folder), config=config, quantization_config=method.carry(load), **options)
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = checkpoint.name
    if adapter:
        adapter.apply(model, options.get("adapter_name", "default"))
    return result
