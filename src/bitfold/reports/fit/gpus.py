"""The memory of common cards, of the installed ones, of a CPU, and of whatever a user types."""

import re
from dataclasses import dataclass

from bitfold._core import abi
from bitfold.errors import BitfoldError
from bitfold.reports.errors import ReportError

MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class Chip:
    capability: int
    multiprocessors: int
    gigabytes_a_second: int


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    sold_as_gb: int | None = None
    installed: bool = False
    cpu: bool = False
    chip: Chip | None = None
    has_kernels: bool = True


# Name, the GB on the box, the MiB that nvidia-smi shows, and the chip. Among equals, the earlier card is the one meant.
# csrc/plan/rates.cpp gives the sources.
CARDS = tuple(
    Gpu(name, mib * MIB, gb, chip=Chip(*chip))
    for name, gb, mib, *chip in (
        ("RTX 4060", 8, 8188, 89, 24, 272),
        ("RTX 3070", 8, 8192, 86, 46, 448),
        ("RTX 3080", 10, 10240, 86, 68, 760),
        ("RTX 4070", 12, 12282, 89, 46, 504),
        ("RTX 4070 Super", 12, 12282, 89, 56, 504),
        ("RTX 4070 Ti", 12, 12282, 89, 60, 504),
        ("RTX 3060", 12, 12288, 86, 28, 360),
        ("RTX 3080 Ti", 12, 12288, 86, 80, 912),
        ("RTX 5070", 12, 12227, 120, 48, 672),
        ("RTX 4080", 16, 16376, 89, 76, 717),
        ("RTX 4080 Super", 16, 16376, 89, 80, 736),
        ("RTX 4070 Ti Super", 16, 16376, 89, 66, 672),
        ("RTX 4060 Ti", 16, 16380, 89, 34, 288),
        ("RTX 4060 Ti", 8, 8188, 89, 34, 288),
        ("RTX 5060 Ti", 16, 16311, 120, 36, 448),
        ("RTX 5060 Ti", 8, 8151, 120, 36, 448),
        ("RTX 5070 Ti", 16, 16303, 120, 70, 896),
        ("RTX 5080", 16, 16303, 120, 84, 960),
        ("RTX A4000", 16, 16376, 86, 48, 448),
        ("RTX 4090", 24, 24564, 89, 128, 1008),
        ("RTX 3090", 24, 24576, 86, 82, 936),
        ("RTX 3090 Ti", 24, 24564, 86, 84, 1008),
        ("RTX A5000", 24, 24564, 86, 64, 768),
        ("L4", 24, 23034, 89, 58, 300),
        ("A10", 24, 23028, 86, 72, 600),
        ("A10G", 24, 23028, 86, 80, 600),
        ("RTX 5090", 32, 32607, 120, 170, 1792),
        ("RTX A6000", 48, 49140, 86, 84, 768),
        ("RTX 6000 Ada", 48, 49140, 89, 142, 960),
        ("L40S", 48, 46068, 89, 142, 864),
        ("L40", 48, 46068, 89, 142, 864),
        ("A40", 48, 46068, 86, 84, 696),
        ("H100", 80, 81559, 90, 132, 3350),
        ("A100", 80, 81920, 80, 108, 2039),
        ("A100", 40, 40960, 80, 108, 1555),
        ("H100 NVL", 94, 95830, 90, 132, 3938),
        ("RTX PRO 6000", 96, 97887, 120, 188, 1792),
        ("H200", 141, 143771, 90, 132, 4800),
        ("B200", 180, 183359, 100, 148, 7700),
    )
)
# Cards whose memory is known, but not their rates. A laptop's depend on its power limit.
_UNRATED = tuple(
    Gpu(name, mib * MIB, round(mib / 1024))
    for name, sizes in {
        "RTX 3050": (8192, 6144),
        "RTX 3060": (8192,),
        "RTX 3060 Ti": (8192,),
        "RTX 3070 Ti": (8192,),
        "RTX 3080": (12288,),
        "RTX 5050": (8151,),
        "RTX 5060": (8151,),
        "RTX 2050": (4096,),
        "RTX 3050 Laptop": (4096, 6144),
        "RTX 3050 Ti Laptop": (4096,),
        "RTX 3060 Laptop": (6144,),
        "RTX 3070 Laptop": (8192,),
        "RTX 3070 Ti Laptop": (8192,),
        "RTX 3080 Laptop": (8192, 16384),
        "RTX 3080 Ti Laptop": (16384,),
        "RTX 4050 Laptop": (6141,),
        "RTX 4060 Laptop": (8188,),
        "RTX 4070 Laptop": (8188,),
        "RTX 4080 Laptop": (12282,),
        "RTX 4090 Laptop": (16376,),
        "RTX 5050 Laptop": (8151,),
        "RTX 5060 Laptop": (8151,),
        "RTX 5070 Laptop": (8151,),
        "RTX 5070 Ti Laptop": (12227,),
        "RTX 5080 Laptop": (16303,),
        "RTX 5090 Laptop": (24463,),
        "RTX A1000 Laptop": (4096, 6144),
        "RTX A2000 Laptop": (4096, 8192),
        "RTX A3000 Laptop": (6144, 12288),
        "RTX 1000 Ada Laptop": (6141,),
        "RTX 2000 Ada Laptop": (8188,),
        "RTX 3000 Ada Laptop": (8188,),
        "RTX 3500 Ada Laptop": (12282,),
        "RTX 4000 Ada Laptop": (12282,),
        "RTX 5000 Ada Laptop": (16376,),
    }.items()
    for mib in sizes
)
TABLE_SIZES_GB = (16, 24, 32, 48, 80, 96, 141)
ALL_SIZES_GB = (8, 10, 12, *TABLE_SIZES_GB, 180)

_SIZE = re.compile(r"(?<![a-z0-9.,])(\d{1,7}(?:[.,]\d{1,2})?) ?(gib|gb|g|mib|mb)(?![a-z])")
_FILLER = re.compile(
    r"nvidia|geforce|rtx|gpu|generation|blackwell|(max.q )?(workstation|server) edition|sxm\d?|pcie|hbm\d?e?"
)
_LAPTOP = re.compile(r"mobile|notebook|(with )?max.q( design)?|(?<=0)m$")
_LISTED = re.compile(r"^gpu \d+:|\(uuid:.*\)")  # what `nvidia-smi -L` adds to a name
_OLD_NVIDIA = "Turing and older NVIDIA GPUs"
_WITHOUT_KERNELS = {
    "AMD GPUs": r"amd|radeon|ryzen|instinct|\brx ?\d|\bmi ?\d\d|\d ?xtx?\b",
    "Apple GPUs": r"apple|\bi?mac|\bm[1-9](?!\d)|\bmps\b|metal",
    "Intel GPUs": r"intel|\barc\b|\biris\b",
    _OLD_NVIDIA: r"turing|gtx|titan|quadro|\b(gt|mx) ?\d|(?<!\d)(20[678]0|16[356]0|10[5-8]0)(?!\d)"
    r"|\b(t4|t\d{3,4}|[pv]100s?|p40?|k80)\b",
}


def installed() -> list[Gpu]:
    """This machine's GPUs, with the memory that CUDA can use on them."""
    try:
        found = [abi.get_device_info(index) for index in range(abi.device_count())]
    except BitfoldError:  # An estimate needs no working library; `doctor` reports a broken one.
        return []
    return [
        Gpu(info.name.decode(errors="replace"), info.memory_bytes, installed=True, has_kernels=info.capability >= 80)
        for info in found
    ]


def no_kernels(name: str, kind: str = _OLD_NVIDIA) -> str:
    return (
        f"Bitfold has no kernels for {kind}, such as the {name}. It needs an NVIDIA GPU from Ampere (RTX 30) on, and "
        "otherwise runs on the CPU: see what fits there with --ram installed."
    )


def table(sizes_gb: tuple[int, ...] = TABLE_SIZES_GB) -> list[Gpu]:
    """One card of each size, and the installed ones, smallest first."""
    rows = [_sold_as(gb) for gb in sizes_gb]
    for mine in dict.fromkeys(card for card in installed() if card.has_kernels):
        twins = [row for row in rows if _key(row.name) == _key(_SIZE.sub("", mine.name.lower()))]
        rows = [row for row in rows if row not in twins]
        rows.append(Gpu(mine.name, mine.memory_bytes, twins[0].sold_as_gb if twins else None, installed=True))
    return sorted(rows, key=lambda row: row.memory_bytes)


def parse(spec: str | float) -> Gpu:
    """The card meant by a size (`24GB`, `24 gb`, `24GiB`, `24564MiB`), a name (`rtx4090`), both, or `installed`."""
    text = _plain(spec)
    if text == "cpu":
        return parse_ram("installed")
    if text in ("installed", "auto"):
        if not (mine := installed()):
            raise ReportError(
                "No NVIDIA GPU was found on this machine, and AMD and Apple GPUs have no kernels. "
                "Name a card or a size, such as 24GB, or ask about the CPU with --ram installed."
            )
        if not (usable := [card for card in mine if card.has_kernels]):
            raise ReportError(no_kernels(mine[0].name))
        return usable[0]
    if re.fullmatch(r"\d{1,3}([.,]\d{1,2})?", text):
        text += "gb"

    # nvidia-smi's CSV has the memory last, after a name that may hold a size too.
    sizes = list(_SIZE.finditer(text))
    others, size = sizes[:-1], sizes[-1] if sizes else None
    name = _SIZE.sub("", text).strip(" ,")
    for kind, pattern in _WITHOUT_KERNELS.items():
        if re.search(pattern, name):
            raise ReportError(no_kernels(str(spec).strip(), kind))
    # Its table cuts a long name short, and so makes a laptop's look like a desktop card's.
    named = [] if re.search(r"\.\.|…", name) else _cards_named(name)
    if not size and named:
        return named[0]
    if not size or (not named and (others or not re.fullmatch(r"|[a-z]{2}.*|[a-z]\d{2}.*", name))):
        raise ReportError(
            f"Unknown GPU {spec!r}. Give one card's memory, such as 24GB or the 24564MiB that nvidia-smi shows, "
            "or its whole name, as `nvidia-smi -L` prints it."
        )

    amount = float(size[1].replace(",", "."))
    if amount == 0:
        raise ReportError(f"A GPU of {spec!r} has no memory. Give its size, such as 24GB.")
    if size[2].startswith("m"):
        return Gpu(named[0].name if named else f"{amount:g} MiB GPU", int(amount * MIB))
    # Memory is sold in binary units whatever the box says, so GB and GiB are the same card.
    fallback = Gpu(named[0].name if named else f"{amount:g} GiB GPU", int(amount * GIB))
    return next((card for card in (named if name else CARDS) if card.sold_as_gb == amount), fallback)


def other_size(spec: str | float) -> Gpu | None:
    """The card that `spec` could also mean, if it gives no size and that name is sold in two."""
    others = _cards_named(_plain(spec))[1:]
    return others[0] if others else None


def device_info(spec: str) -> abi.DeviceInfo:
    """A listed card as CUDA would describe it, for the planner."""
    names = ", ".join(dict.fromkeys(card.name for card in CARDS))
    unrated = ReportError(f"There are no rates for the GPU {spec!r}. Name one of these: {names}.")
    try:
        card = parse(spec)
    except ReportError:
        raise unrated from None
    if not (chip := card.chip):
        raise unrated
    name = f"GeForce {card.name}" if re.match(r"RTX [345]0[5-9]0", card.name) else card.name
    shared_kib = {80: 163, 90: 227, 100: 227}.get(chip.capability, 99)
    sizes = shared_kib << 10, True, card.memory_bytes, chip.gigabytes_a_second * 10**9
    return abi.DeviceInfo(name.encode(), chip.capability, chip.multiprocessors, *sizes)


def parse_ram(spec: str | float) -> Gpu:
    """A CPU with this much memory (`16GB`, `1.5 TB`), or with what this machine has free (`installed`)."""
    text = str(spec).lower().strip()
    if text in ("installed", "auto"):
        import torch

        from bitfold._core import native

        return Gpu("this machine's free RAM", native.free_bytes(torch.device("cpu")), installed=True, cpu=True)
    size = re.fullmatch(r"(\d{1,7}(?:[.,]\d{1,2})?) *(?:([mgt])(?:i?b)?)?", text)
    if not size or not (amount := float(size[1].replace(",", "."))):
        raise ReportError(f"Cannot read {spec!r} as an amount of RAM. Give a size, such as 16GB, or installed.")
    return Gpu("a CPU's RAM", int(amount * {"m": MIB, "t": 1024 * GIB}.get(size[2], GIB)), cpu=True)


def _sold_as(gb: int) -> Gpu:
    return next(card for card in CARDS if card.sold_as_gb == gb)


def _plain(spec: str | float) -> str:
    return " ".join(re.sub(r"(?<=\w)[-_]", " ", _LISTED.sub("", str(spec).lower().strip())).split())


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", _LAPTOP.sub("laptop", _FILLER.sub("", name.lower())))


def _cards_named(name: str) -> list[Gpu]:
    """One for each size. A name that only laptops have, such as the RTX 4050's, needs no "Laptop"."""
    key = _key(name)
    key = {"4050": "4050laptop", "3050ti": "3050tilaptop", "2050laptop": "2050"}.get(key, key)
    return [card for card in (*CARDS, *_UNRATED) if _key(card.name) == key]
