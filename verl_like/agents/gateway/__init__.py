"""The gateway: an OpenAI and Anthropic endpoint for each episode, served by the policy in training."""
