"""What a model gains from packing, and whether it is still the same model: fit, inspect, evaluate and doctor."""
