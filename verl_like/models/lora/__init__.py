"""LoRA: adapters as plain data, and their injection into a model by PEFT."""
