# Warm-up, stable, decay. With a warm-up in steps, runs of different lengths are the same until the shorter one decays.
defaults: [_shared, _self_]
name: wsd
decay_fraction: 0.2  # share of all steps, at the end, in which the lr falls linearly
final_factor: 0.0    # lr factor at the end
