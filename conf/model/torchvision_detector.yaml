_target_: runner.components.torchvision_detector
name: fasterrcnn_resnet50_fpn  # any torchvision detection model
pretrained: false  # true (COCO), an id (COCO_V1; IMAGENET1K_V1 for the backbone alone) or a file
options: {}        # further arguments of the builder, such as {box_detections_per_img: 300}
