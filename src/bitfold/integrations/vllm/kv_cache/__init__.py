"""A packed KV cache in vLLM. `choice` says where, `memory` holds it, and `backend` runs the `steps` over it."""
