defaults: [_shared, _self_]
subset_ratio: 0.5  # share of the training set
subset_size: null  # a count; wins over subset_ratio when set
subset_seed: 0     # chooses the subset, whatever the run's seed
