"""Layers that carry a state from token to token: short convolutions, gated delta nets and Mamba."""
