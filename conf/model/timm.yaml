_target_: runner.components.timm_classifier
name: resnet18     # any timm model, with or without a tag
pretrained: false  # true, a weights id (a1_in1k, timm/resnet18.a1_in1k) or a file
options: {}        # further arguments of timm.create_model, such as {drop_path_rate: 0.1}
