"""Vision-language models: image preprocessing and image embeddings."""
