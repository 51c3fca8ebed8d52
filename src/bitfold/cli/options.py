"""Arguments that several commands take."""

from enum import Enum
from typing import Annotated

import typer


class Layout(str, Enum):
    auto = "auto"
    compact = "compact"
    fast = "fast"


class KvCache(str, Enum):
    bf16 = "bf16"
    packed = "packed"


Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.", metavar="NAME")]
LayoutOption = Annotated[Layout, typer.Option(help="compact is smallest, fast takes 12 bits.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub model.", metavar="NAME")]
Packed = Annotated[str, typer.Argument(help="A packed folder, or the Hub id of one.", metavar="PACKED")]
