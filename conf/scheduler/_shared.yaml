warmup_fraction: 0.05  # share of all steps
warmup_epochs: null    # wins over warmup_fraction when set
warmup_steps: null     # wins over both when set
warmup_start: 0.01     # lr factor of the first step
