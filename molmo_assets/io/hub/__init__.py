"""The Hugging Face hub, within its rate limits."""
