_target_: parts.TwoViewNet
