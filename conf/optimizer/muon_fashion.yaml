# The optimizer of experiment=fashion_mnist_fast.
defaults: [muon, _self_]
weight_decay: 0.1
