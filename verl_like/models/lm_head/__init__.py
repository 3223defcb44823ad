"""The LM head: log-probs, entropy and distillation losses, without materializing the full logits."""
