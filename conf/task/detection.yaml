_target_: runner.components.Detection
iou_type: null   # bbox, segm or keypoints; null takes what the model predicts
evaluator: auto  # pycocotools, hotcoco, or auto: hotcoco when it is installed
pictures: 4      # validation images to draw at each evaluation
