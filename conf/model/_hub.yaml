# The keys of Hugging Face models.
revision: null             # a commit, branch or tag; null takes the latest commit, and saves it here
pretrained: true           # false for random weights, or a weights file
options: {}                # changes to its config.json, such as {drop_path_rate: 0.1}
without_processor: refuse  # for weights that have no processor file: refuse, or normalise as imagenet or as their model_type does
