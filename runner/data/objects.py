from runner.tasks.detection.split import ObjectSplit, mirrored_keypoints  # noqa: F401  # TRANSITION
