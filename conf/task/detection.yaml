_target_: runner.components.Detection
iou_type: null   # bbox, segm or keypoints; null takes what the model predicts
evaluator: auto  # pycocotools, hotcoco, or auto: hotcoco when it is installed
pictures: 4      # validation images to draw at each evaluation
max_detections: auto  # for an image, in the model and the scores; auto follows the data; null: the model's, and COCO's 100
cross_fit_thresholds: true  # validation's F1 scores each image at a threshold that was chosen without it
