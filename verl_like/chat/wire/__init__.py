"""OpenAI's and Anthropic's wire formats, which `verl-like serve` and the agents' gateway share."""
