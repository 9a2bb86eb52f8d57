"""Named indices into the 468 face landmarks. Left and right refer to the image, not to the person."""

LANDMARK_COUNT = 468

LEFT_EYE_OUTER, LEFT_EYE_INNER, RIGHT_EYE_INNER, RIGHT_EYE_OUTER = 33, 133, 362, 263
LEFT_SIDE, RIGHT_SIDE = 234, 454
LEFT_TEMPLE, RIGHT_TEMPLE = 127, 356
FOREHEAD, NOSE_BRIDGE, NOSE_TIP, NOSE_BASE, CHIN = 10, 168, 4, 2, 152
LEFT_MOUTH, RIGHT_MOUTH = 61, 291

# Clockwise from the forehead.
OUTLINE = [
    10, 338, 297, 332, 284, 251, 389, 356, 454, 323, 361, 288, 397, 365, 379, 378, 400, 377,
    152, 148, 176, 149, 150, 136, 172, 58, 132, 93, 234, 127, 162, 21, 54, 103, 67, 109,
]  # fmt: skip
OUTER_LIPS = [61, 185, 40, 39, 37, 0, 267, 269, 270, 409, 291, 375, 321, 405, 314, 17, 84, 181, 91, 146]
# Left to right. The two lips share the inner corners.
INNER_CORNERS = [78, 308]
UPPER_LIP = [191, 80, 81, 82, 13, 312, 311, 310, 415]
LOWER_LIP = [95, 88, 178, 87, 14, 317, 402, 318, 324]
# One row per eye, from the outer corner to the inner corner.
UPPER_LIDS = [[246, 161, 160, 159, 158, 157, 173], [466, 388, 387, 386, 385, 384, 398]]
LOWER_LIDS = [[7, 163, 144, 145, 153, 154, 155], [249, 390, 373, 374, 380, 381, 382]]
