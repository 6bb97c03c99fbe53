_target_: runner.components.torchvision_classifier
name: resnet18     # any torchvision classification model
pretrained: false  # true, a weights id (IMAGENET1K_V1, timm/resnet18.a1_in1k) or a file
options: {}        # further arguments of the builder, such as {dropout: 0.1}
