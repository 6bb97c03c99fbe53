_target_: runner.components.Detection
iou_type: null   # bbox, segm or keypoints; null takes what the model predicts
evaluator: auto  # pycocotools, hotcoco, or auto: hotcoco when it is installed
pictures: 4      # validation images to draw at each evaluation
max_detections: null  # for an image, in the model, the scores and predict; null: the model's own, and COCO's 100
