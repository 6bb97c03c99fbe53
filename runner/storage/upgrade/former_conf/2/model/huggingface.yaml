_target_: runner.components.huggingface_classifier
name: microsoft/resnet-50
revision: null
pretrained: true
options: {}
