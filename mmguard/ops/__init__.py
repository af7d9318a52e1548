"""IoU and losses as tensor functions that need torch alone."""
