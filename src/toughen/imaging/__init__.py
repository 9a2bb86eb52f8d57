"""Image decoding, color conversion and cropping, on PIL images and NumPy arrays. No module here imports torch."""
