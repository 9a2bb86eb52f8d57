"""A software renderer whose primitives are independent of the subject that they draw.

Coordinates: x points right, y down and z away from the camera, which is orthographic. The center of the pixel in
row r and column c is at (c + 0.5, r + 0.5). Texture coordinates run from 0 to 1, left to right and top to bottom.

Color: light is summed in linear RGB, which is approximated as the square of the encoded (stored) value.
"""
