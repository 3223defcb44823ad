"""TensorBoard, Weights & Biases and MLflow, each behind a queue, so that none can stall training."""
