"""Agent loops: coroutines that run an episode, with its tools and environment, and record its trajectory."""
