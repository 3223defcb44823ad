"""Datasets: from files to validated, tokenized prompts and supervised examples, and dataset preparation."""
