"""Modules, live or loaded: their classes, their state, and the methods that are compiled over it."""
