"""The callable: checking and converting its arguments, choosing a version, and running it."""
