defaults: [_shared, _self_]
name: multistep
milestones: null  # epochs at which the lr drops; null: at half and three quarters of the run
gamma: 0.1        # each drop multiplies the lr by this
