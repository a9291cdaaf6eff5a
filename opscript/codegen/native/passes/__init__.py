"""Rewrites of a plan that hold for every target and host."""
