"""accelerate pickles a state dict as it is, and a pack in a `.bin` could be opened only with Bitfold."""

from accelerate import accelerator, checkpointing, utils

from bitfold.integrations.patches.savers import unpacking

accelerator.save = checkpointing.save = utils.save = unpacking(utils.save)
