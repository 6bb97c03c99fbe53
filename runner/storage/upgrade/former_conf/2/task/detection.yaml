_target_: runner.components.Detection
iou_type: null
evaluator: auto
pictures: 4
max_detections: null
