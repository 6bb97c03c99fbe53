defaults: [torchvision_detector, _self_]
name: ssdlite320_mobilenet_v3_large
