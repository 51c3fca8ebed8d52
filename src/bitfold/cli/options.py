"""Arguments that several commands take."""

from enum import Enum
from typing import Annotated

import typer


class Layout(str, Enum):
    auto = "auto"
    compact = "compact"
    fast = "fast"


Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub model.", metavar="NAME")]
Packed = Annotated[str, typer.Argument(help="A packed folder, or the Hub id of one.", metavar="PACKED")]
