"""What MMDetection's models, datasets and configs mean, on both generations."""
