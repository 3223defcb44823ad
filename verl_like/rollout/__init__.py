"""Rollout engines: the built-in `hf` engine, vLLM and SGLang, and the transports that bring them new weights."""
