"""Model weights: their names, dtypes and safetensors files, and dummy weights."""
