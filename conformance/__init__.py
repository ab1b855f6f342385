"""Device against oracle: cases, captures, recordings and comparison. Nothing here is public."""
