"""Face detection, landmarks and alignment, on PIL images and NumPy arrays. No module here imports torch."""
