"""The CPU as a target: fitting a plan to its registers, caches and cores, and emitting vector code for it."""
