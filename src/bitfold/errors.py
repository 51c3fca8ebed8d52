"""Errors meant for users. Each message names the cause and, where there is one, the remedy."""


class BitfoldError(Exception):
    """The base of every error that Bitfold raises on purpose."""


class ArgumentError(BitfoldError, ValueError):
    """A shape, type, device or option that cannot be served."""


class DamagedError(BitfoldError, ValueError):
    """Packed bytes that are not what was written."""


class NewerFormatError(BitfoldError, ValueError):
    """A pack or folder written by a later Bitfold."""


class DeviceError(BitfoldError, RuntimeError):
    """A GPU that is absent, unsupported or failing."""


class OutOfMemoryError(BitfoldError, MemoryError):
    """Too little memory on the host or a GPU."""


class LibraryError(BitfoldError, OSError):
    """The native library is missing or does not match the package."""
