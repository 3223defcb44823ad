"""Constrained decoding through llguidance. Every engine runs this code, so a constraint means the same on all."""
