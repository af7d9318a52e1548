"""Say where a detector's mAP goes, and which labels are probably wrong."""
