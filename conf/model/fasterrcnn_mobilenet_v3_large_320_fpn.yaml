defaults: [torchvision_detector, _self_]
name: fasterrcnn_mobilenet_v3_large_320_fpn
