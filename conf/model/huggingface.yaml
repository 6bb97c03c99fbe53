# A Hugging Face image classifier, or a bare backbone with a new head.
_target_: runner.components.huggingface_classifier
name: microsoft/resnet-50  # a repository's id, or a folder
revision: null             # a commit, branch or tag; null takes the latest commit, and saves it here
pretrained: true           # false for random weights, or a weights file
options: {}                # changes to its config.json, such as {drop_path_rate: 0.1}
