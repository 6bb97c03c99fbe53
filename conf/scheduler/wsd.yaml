# Warm-up, stable, decay. Runs of different lengths are the same until the shorter one decays.
defaults: [_shared, _self_]
name: wsd
warmup_fraction: null  # null: 20 steps, so that it does not depend on the length; a fifth of a run of under 100
decay_fraction: 0.2    # share of all steps, at the end, in which the lr falls linearly
final_factor: 0.0      # lr factor at the end
