"""What transformers and diffusers share: the way through `from_pretrained`, `save_pretrained` and `push_to_hub`."""
