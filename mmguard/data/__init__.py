"""COCO and VOC files, read into tables as MMDetection's loaders would read them."""
