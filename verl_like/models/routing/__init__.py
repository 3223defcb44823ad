"""Routing replay (R3): recording the experts that an engine's routers choose, and imposing them on the trainer's."""
