_target_: runner.components.mlp
widths: [256, 128]  # hidden layers
dropout: 0.0        # after each hidden layer
pretrained: false   # or a weights file
