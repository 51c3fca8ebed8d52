"""What a decode step needs besides its products: the paged cache, attention, the small kernels, and CUDA graphs."""
