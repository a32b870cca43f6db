"""Where model files live: folders, buckets and the Hugging Face hub."""
