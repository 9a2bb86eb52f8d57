"""A textured 3D head fitted to one image, and its rendering under new lighting, pose and occlusion.

Lengths are in face widths from the center of the face, along the axes of `toughen.render`.
"""
