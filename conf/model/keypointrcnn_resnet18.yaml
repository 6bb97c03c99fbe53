defaults: [fasterrcnn_resnet18, _self_]
detector: keypointrcnn
