"""Photos with boxes around their objects, in COCO or YOLO format."""
