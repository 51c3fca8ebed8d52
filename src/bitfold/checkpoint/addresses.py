"""A model's address on the Hub, as a browser shows it."""

import os
import re
from urllib.parse import unquote, urlsplit

from bitfold.checkpoint.files import CheckpointError
from bitfold.checkpoint.selection import is_weights

_ADDRESS = re.compile(r"https?://|(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "docs", "blog", "models", "settings")
_PAGE = re.compile(
    r"(?P<model>[^/]+/[^/]+?)(\.git)?"
    r"(/(?P<view>tree|blob|resolve|raw|commit)/(?P<revision>refs/(pr|convert)/[^/]+|[^/]+)(?P<inside>/.*)?"
    r"|/(discussions|commits|settings)(/.*)?)?"
)


def hub_name(text: str, revision: str | None = None) -> tuple[str, str | None]:
    """The Hub id that an address means, with any path inside it, and its revision. Other text is given back as it is.

    A `revision` that is given wins over the address's.
    """
    if not _ADDRESS.match(text) or os.path.lexists(text):
        return text, revision
    from huggingface_hub import constants

    address, mirror = urlsplit(text if "://" in text else f"https://{text}"), urlsplit(constants.ENDPOINT)
    path = address.path.removeprefix(mirror.path) if address.netloc == mirror.netloc else address.path
    page = _PAGE.fullmatch(path.strip("/"))
    if address.netloc.lower() not in (*_HOSTS, mirror.netloc) or not page or page["model"].split("/")[0] in _NOT_MODELS:
        raise CheckpointError(
            f"{text} is not a model's page on the Hugging Face Hub. Give its id, such as OWNER/MODEL, "
            "or download it and give its folder."
        )
    inside = unquote(page["inside"] or "")
    if page["view"] != "tree" and not is_weights(inside.rpartition("/")[2]):
        inside = inside.rpartition("/")[0]  # a card or a config stands for the model beside it
    return page["model"] + inside, revision or (page["revision"] and unquote(page["revision"]))
