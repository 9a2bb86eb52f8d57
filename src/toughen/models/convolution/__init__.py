"""Convolutions that train faster than the built-in ones on a CPU in float32."""
