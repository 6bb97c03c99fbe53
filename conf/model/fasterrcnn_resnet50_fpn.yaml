defaults: [torchvision_detector, _self_]
name: fasterrcnn_resnet50_fpn
