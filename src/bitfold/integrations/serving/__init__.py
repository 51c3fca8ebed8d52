"""What the serving engines' adapters share. Nothing here imports an engine."""
